"""A stand-in for W&B's server on loopback: just enough for a run, its resumption, and saved views."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = b""
        self.files = {}  # By run id, then file name, then line number.
        self.views = []

    def history(self, run):
        return [
            json.loads(line) for _, line in sorted(self.files[run].get("wandb-history.jsonl", {}).items())
        ]

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            for name, chunk in request.get("files", {}).items():
                lines = self.files[path.split("/")[-2]].setdefault(name, {})
                lines.update(enumerate(chunk["content"], chunk["offset"]))
            return {}
        query, variables = request.get("query", ""), request.get("variables") or {}
        if "upsertBucket" in query:
            self.files.setdefault(variables["name"], {})
            project = {"id": "p", "name": variables["project"], "entity": {"id": "e", "name": "clinic"}}
            bucket = {"id": "b", "name": variables["name"], "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"id": "p", "name": "p", "bucket": self._resumed(variables["name"])}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}}
        if "upsertView" in query:
            self.views.append(variables)
            return {"data": {"upsertView": {"view": {"id": "v", "name": variables["name"]}}}}
        if "viewer" in query:
            return {"data": {"viewer": {"id": "u", "entity": "clinic", "username": "user", "flags": "{}"}}}
        return {"data": {}}

    def _resumed(self, run):
        if run not in self.files:
            return None
        history = self.history(run)
        return {
            "id": "b",
            "name": run,
            "summaryMetrics": self.files[run]["wandb-summary.json"][0],
            "historyLineCount": len(history),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(history[-1])]),
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received += body
        request = json.loads(body) if body.startswith(b"{") else {}
        reply = json.dumps(self.server.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
