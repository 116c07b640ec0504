"""One W&B run for a training. The library runs in another process (writer.py), and only sees what we send."""

import atexit
import os
import queue
import secrets
import subprocess
import threading
from collections.abc import Generator, Iterator
from typing import Any

from embryo_dist.config.training import TrainConfig
from embryo_dist.distributed.child import Child
from embryo_dist.errors import Interrupted
from embryo_dist.files import write_text
from embryo_dist.runs import Run
from embryo_dist.terminal import say
from embryo_dist.tracking.shared import final_metrics, shared_options

Metrics = dict[str, Any]

SECONDS_TO_CLOSE = 90.0


def tracked(history: Iterator[Metrics], config: TrainConfig) -> Generator[Metrics, None, None]:
    """Pass on one attempt's metrics while logging them, then log the run's results."""
    run = Run(config.out)
    if config.wandb == "disabled" or run.results_file.exists():
        yield from history
        return
    writer = _idle.pop() if _idle else _Writer()
    started = failed = False
    try:
        for metrics in history:
            if not started:
                writer.post(**_attempt(run, config, first=metrics))
                started = True
            writer.post(metrics=metrics)
            yield metrics
        if run.results_file.exists():
            if not started:
                writer.post(**_attempt(run, config, first=None))
                started = True
            files = {"predictions": run.predictions_file, "report": run.report_file, "model": run.model_file}
            writer.post(results=final_metrics(run), files=[files[name] for name in config.wandb_upload])
    except Exception as error:
        failed = not isinstance(error, Interrupted)
        raise
    finally:
        try:
            if isinstance(history, Generator):
                history.close()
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
    """The metrics of earlier attempts. One that was killed never handed W&B its last few."""

    def order(metrics: Metrics) -> tuple[int, bool]:
        return metrics["step"], "kept" in metrics

    history = run.metrics() if run.metrics_file.exists() else []  # Ranks have begun to add this attempt's.
    return [each for each in history if first is None or order(each) < order(first)]


class _Writer(Child):
    """It serves one attempt after another, so a sweep imports W&B once a worker."""

    def __init__(self) -> None:
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        super().__init__("embryo_dist.tracking.writer", os.environ, start_new_session=True, **quiet)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[str] = queue.SimpleQueue()
        for pump in (self._deliver, self._listen):  # In threads: training never waits on the channel.
            threading.Thread(target=pump, daemon=True).start()

    def _deliver(self) -> None:
        for message in iter(self._outbox.get, None):
            self.send(message)

    def _listen(self) -> None:
        for reply in self:
            (self._outcomes.put if reply in ("closed", "failed") else say)(reply)
        self._outcomes.put("died")
        self._outbox.put(None)

    def post(self, **message: object) -> None:
        self._outbox.put(message)

    def finish(self, failed: bool) -> bool:
        """Close the W&B run, and say whether this writer can serve another."""
        self.post(exit_code=int(failed))
        try:
            outcome = self._outcomes.get(timeout=SECONDS_TO_CLOSE)
        except queue.Empty:
            outcome = "hung"
        if outcome in ("died", "hung"):
            say(f"W&B {outcome}, so its run is incomplete: metrics.jsonl has every line.")
        if outcome != "closed":
            self.end(seconds=0)
        return outcome == "closed"


_idle: list[_Writer] = []


@atexit.register
def end_writers() -> None:
    while _idle:
        _idle.pop().end(seconds=5)
