"""The process that talks to W&B: JSON messages in on stdin, sentences for the user out on stdout.

Being apart from training, it can hang, crash or print without harm. When training is killed, it
sees its input end and closes the run.
"""

import itertools
import json
import os
import queue
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]

SECONDS_TO_CONNECT = 15.0
SECONDS_TO_UPLOAD = 45.0

# Given a cache folder, W&B would link its absolute path into each run.
ENVIRONMENT = {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": os.devnull}
# By default W&B records the host, user, command line, packages, git state, source and console.
PRIVATE = {
    "host": "node",
    "username": "user",
    "program": "embryo-dist",
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "sagemaker_disable": True,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
AXES = {"roc/true_positive_rate": "roc/false_positive_rate", "calibration/observed": "calibration/predicted"}
"""The logged keys that are not plotted against `step`."""
HOW_TO_SYNC = "to upload it, run `wandb sync wandb/offline-run-*` in the run folder."


def main() -> None:
    # Slurm signals every process of a job, and training still has lines to send after that.
    for warning in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(warning, signal.SIG_IGN)
    os.environ.pop("WANDB_SERVICE", None)
    os.environ.update(ENVIRONMENT)
    messages = _messages()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        with suppress(ImportError):  # Reported with the first run; imported now, while training starts.
            import wandb  # noqa: F401
        reachable = True
        for number, opening in enumerate(messages):
            attempt = _until_finish(messages)
            # W&B copies its folder's path into its logs, so it gets a link with a neutral name.
            link = Path(f"run{number}")
            try:
                link.symlink_to(opening["start"]["folder"])
                run = _open(opening["start"], link, reachable)
                reachable &= run.offline != opening["start"]["online"]
                _write(run, opening["start"]["earlier"], attempt)
            except Exception as error:
                _reply(
                    say=f"W&B failed ({_cause(error)}): training goes on, and metrics.jsonl has every line."
                )
            for _ in attempt:
                pass
            _reply(finished=True)


def _messages() -> Iterator[Message]:
    """Drain stdin in a thread, so that training never waits on a full pipe."""
    waiting: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def drain() -> None:
        with suppress(ValueError):  # A line cut short by a kill.
            for line in sys.stdin:
                waiting.put(json.loads(line))
        waiting.put(None)

    threading.Thread(target=drain, daemon=True).start()
    return itertools.takewhile(bool, iter(waiting.get, None))  # type: ignore[arg-type]


def _until_finish(messages: Iterator[Message]) -> Iterator[Message]:
    for message in messages:
        yield message
        if "finish" in message:
            return


def _reply(**message: object) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def _open(start: Message, folder: Path, reachable: bool) -> Any:
    import wandb

    def init(**how: object) -> Any:
        return wandb.init(
            dir=folder,
            config=start["options"],
            job_type="train",
            reinit="create_new",
            settings=wandb.Settings(
                **PRIVATE, init_timeout=SECONDS_TO_CONNECT, finish_timeout=SECONDS_TO_UPLOAD
            ),
            **{key: start[key] for key in ("name", "group", "project", "entity")},
            **how,
        )

    why = ""
    if start["online"] and reachable:
        try:
            run = init(mode="online", id=start["id"], resume="allow")
            _reply(say=f"W&B: {run.url}")
            return run
        except wandb.Error as error:
            why = f" ({_cause(error)})"
    # An offline run cannot be resumed, and two with one id overwrite each other on the server.
    run = init(mode="offline", id=f"{start['id']}-{secrets.token_hex(2)}")
    _reply(say=f"W&B logs offline{why}: {HOW_TO_SYNC}")
    return run


def _write(run: Any, earlier: list[Message], attempt: Iterator[Message]) -> None:
    exit_code = 1
    try:
        # `step` is a field like any other: W&B's own counter drops what a resumed run repeats.
        run.define_metric("*", step_metric="step", step_sync=False)
        for key, axis in AXES.items():
            run.define_metric(key, step_metric=axis, summary="none")
        reached = run.summary.get("step", 0) if run.resumed else 0
        for line in earlier:
            if line["step"] >= reached:
                _log(run, line)
        for message in attempt:
            if "line" in message:
                _log(run, message["line"])
            elif "figures" in message:
                _log_figures(run, **message["figures"])
                for file in filter(os.path.exists, message["files"]):
                    run.save(shutil.copy(file, run.dir), base_path=run.dir, policy="now")
            else:
                exit_code = message["finish"]
    finally:
        run.finish(exit_code)


def _log(run: Any, line: Message) -> None:
    run.log({key: value for key, value in line.items() if value is not None})


def _log_figures(run: Any, summary: Message, points: list[Message], confusion: str | None) -> None:
    import wandb

    for point in points:
        run.log(point)
    run.log(summary | ({"confusion_matrix": wandb.Html(confusion)} if confusion else {}))


if __name__ == "__main__":
    main()
