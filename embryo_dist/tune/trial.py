"""What passes between a sweep or study and Ray's processes. Importing it loads neither torch nor Ray."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from embryo_dist.config.training import TrainConfig
from embryo_dist.runs import Run

ENCODER_TRAINED = "encoder.done"
"""In the folder of a study's run that trained its encoder alone, and that therefore has no results.json."""


@dataclass(frozen=True)
class Trial:
    title: str
    config: TrainConfig
    encoder_only: bool = False
    """Stop before the classifier, the test split and the report."""

    @property
    def log_file(self) -> Path:
        return self.config.out / "log.txt"

    @property
    def done(self) -> bool:
        folder = self.config.out
        return Run(folder).results_file.exists() or (
            self.encoder_only and (folder / ENCODER_TRAINED).exists()
        )


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    status: Literal["running", "finished", "pruned", "failed", "interrupted"]
    cause: str = ""


@dataclass(frozen=True)
class Pruning:
    epochs: int
    earlier: list[list[dict[str, Any]]]
    """What each trial that has already ended reported, so that ASHA carries on where it was."""
