"""The Ray actor that runs trials. It is reused, and `training` keeps its data and compiled code meanwhile."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from ray import tune

from embryo_dist.errors import Interrupted, UserError
from embryo_dist.runs import Run
from embryo_dist.tune.trial import Trial


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        os.environ.update(config["environment"])  # Before torch is imported.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        threading.Thread(target=_relay_stop, args=[config["stop_file"]], daemon=True).start()
        self._reports = _reports(config["trial"])

    def step(self) -> dict[str, Any]:
        return next(self._reports, {"done": True, "status": "finished"})

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self._reports = _reports(new_config["trial"])
        return True

    def cleanup(self) -> None:
        self._reports.close()


def _relay_stop(stop_file: Path) -> None:
    """A file reaches every node, and a signal makes training save. Between trials it is ignored."""
    while True:
        time.sleep(0.5)
        if stop_file.exists():
            os.kill(os.getpid(), signal.SIGUSR1)


def _reports(trial: Trial) -> Generator[dict[str, Any], None, None]:
    try:
        yield from _train(trial)
    except Exception as error:
        mistake = isinstance(error, UserError)
        print(error if mistake else traceback.format_exc())
        cause = (
            str(error)
            if mistake
            else f"{type(error).__name__}: {str(error).strip().rpartition(os.linesep)[2]}"
        )
        yield {"status": "interrupted" if isinstance(error, Interrupted) else "failed", "cause": cause}
        raise RuntimeError(cause) from None  # Tune then drops this process, whose GPU may be in any state.


def _train(trial: Trial) -> Generator[dict[str, Any], None, None]:
    trial.config.out.mkdir(parents=True, exist_ok=True)
    with trial.log_file.open("a") as log:
        for descriptor, stream in enumerate((sys.stdout, sys.stderr), 1):
            stream.flush()
            os.dup2(log.fileno(), descriptor)
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        print(f"on GPU {gpus} of this node")
    from embryo_dist.training.train import epochs, train
    from embryo_dist.tune.validation import reports

    if trial.encoder_only:
        with closing(epochs(trial.config)) as metrics:
            yield from reports(Run(trial.config.out), metrics)
    else:
        train(trial.config)
