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
        self._failure = ""

    def step(self) -> dict[str, Any]:
        if self._failure:
            raise RuntimeError(self._failure)  # Tune then drops this process, whose GPU may be in any state.
        try:
            return next(self._reports, {"done": True, "status": "finished"})
        except UserError as error:
            self._failure = str(error)
            print(self._failure)
            status = "interrupted" if isinstance(error, Interrupted) else "failed"
        except Exception as error:
            traceback.print_exc()
            self._failure = f"{type(error).__name__}: {str(error).strip().rpartition(os.linesep)[2]}"
            status = "failed"
        return {"status": status, "cause": self._failure}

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
    run = Run(trial.config.out)
    run.folder.mkdir(parents=True, exist_ok=True)
    with trial.log_file.open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        print(f"on GPU {gpus} of this node")
    from embryo_dist.training.train import epochs, train
    from embryo_dist.tune.validation import reports

    if trial.finish:
        train(trial.config)
    else:
        with closing(epochs(trial.config)) as lines:
            yield from reports(run, lines)
