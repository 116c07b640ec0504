"""One W&B run for a training. The library runs in another process (writer.py), and only sees what we send."""

import atexit
import contextlib
import itertools
import json
import queue
import secrets
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import Interrupted
from embryo_dist.files import write_text
from embryo_dist.runs import Run
from embryo_dist.terminal import say
from embryo_dist.tracking.shared import final_figures, shared_options

Metrics = dict[str, Any]

SECONDS_TO_CLOSE = 90.0


def tracked(lines: Iterator[Metrics], config: TrainConfig) -> Generator[Metrics, None, None]:
    """Pass on one attempt's metrics lines while logging them, then log the run's final figures."""
    run = Run(config.out)
    if config.wandb == "disabled" or run.results_file.exists():
        yield from lines
        return
    writer = _idle.pop() if _idle else _Writer()
    started = failed = False
    try:
        for line in lines:
            if not started:
                started = True
                writer.send(start=_attempt(run, config, first=line))
            writer.send(line=line)
            yield line
        if run.results_file.exists():
            if not started:
                started = True
                writer.send(start=_attempt(run, config, first=None))
            files = {"predictions": run.predictions_file, "report": run.report_file, "model": run.model_file}
            writer.send(figures=final_figures(run), files=[str(files[name]) for name in config.wandb_upload])
    except Exception as error:
        failed = not isinstance(error, Interrupted)
        raise
    finally:
        try:
            if isinstance(lines, Generator):
                lines.close()
        finally:
            if not started or writer.finish(failed):
                _idle.append(writer)


def _attempt(run: Run, config: TrainConfig, first: Metrics | None) -> dict[str, Any]:
    # The folder's name may be an identifier, so the run goes by a random one.
    id_file = run.folder / "wandb" / "run-id"
    if not id_file.exists():
        write_text(id_file, secrets.token_hex(4))
    identity = id_file.read_text().strip()
    options = shared_options(config)
    return {
        "folder": str(run.folder),
        "id": identity,
        "name": f"{options['method']}-{options['backbone']}-{identity}",
        "group": config.wandb_group or identity,
        "project": config.wandb_project,
        "entity": config.wandb_entity,
        "online": config.wandb == "online",
        "options": options,
        "earlier": _earlier(run, first),
    }


def _earlier(run: Run, first: Metrics | None) -> list[Metrics]:
    """The lines of earlier attempts. One that was killed never handed W&B its last few."""

    def order(line: Metrics) -> tuple[int, bool]:
        return line["step"], "val_auc" in line

    if not run.metrics_file.exists():
        return []
    with run.metrics_file.open() as written:  # Ranks may be appending: stop before this attempt's lines.
        lines = map(json.loads, written)
        return list(itertools.takewhile(lambda line: first is None or order(line) < order(first), lines))


class _Writer:
    """A writer process. It serves one attempt after another, so a sweep imports W&B once a worker."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "embryo_dist.tracking.writer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[str] = queue.SimpleQueue()
        for pump in (self._deliver, self._listen):  # In threads: training never waits on a pipe.
            threading.Thread(target=pump, daemon=True).start()

    def _deliver(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:  # `finish` reports a death.
            for message in iter(self._outbox.get, None):
                print(message, file=pipe, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies:
            for reply in map(json.loads, replies):
                if "say" in reply:
                    say(reply["say"])
                if "outcome" in reply:
                    self._outcomes.put(reply["outcome"])
        self._outcomes.put("died")

    def send(self, **message: object) -> None:
        self._outbox.put(json.dumps(message))

    def finish(self, failed: bool) -> bool:
        """Close the W&B run, and say whether this writer can serve another."""
        self.send(finish=int(failed))
        try:
            outcome = self._outcomes.get(timeout=SECONDS_TO_CLOSE)
        except queue.Empty:
            outcome = "hung"
        if outcome in ("died", "hung"):
            say(f"W&B {outcome}, so its run is incomplete: metrics.jsonl has every line.")
        if outcome != "closed":
            self.end(patience=0)
        return outcome == "closed"

    def end(self, patience: float) -> None:
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        self._process.wait()


_idle: list[_Writer] = []


@atexit.register
def end_writers() -> None:
    while _idle:
        _idle.pop().end(patience=5)
