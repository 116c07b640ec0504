"""What a report is made from, and how to get it again from a finished run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.checks import matching_task
from embryo_dist.evaluation.features import features
from embryo_dist.evaluation.outliers import excess
from embryo_dist.evaluation.scores import Indices, Scores, read_scores, score_rows
from embryo_dist.models.saved import Model, load_model
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.task import Task, refolded


@dataclass(frozen=True, eq=False)
class Evidence:
    run: Run
    model: Model
    task: Task
    test: Scores
    features: Tensor
    """Those of `test`."""
    val: Scores | None
    """None on shards other than the run's own."""
    calibration: dict[str, Any]
    trained_with: dict[str, str]
    """Versions."""
    split: str = "test"
    """Which rows of the shards `test` holds: their test split, or `all`."""
    notes: tuple[str, ...] = ()

    def outliers(self) -> dict[str, Any] | None:
        """How many of `test` would get no score from `predict`. None if the model has no limits."""
        if not self.model.summary:
            return None
        rows = self.test.samples.index.to_numpy()
        count = int((excess(self.model.summary, self.task.shards.read, rows, self.features) > 1).sum())
        return {"embryos": count, "share": count / len(rows) if len(rows) else None}


def gather_evidence(run: Run, shards: Shards, split: str = "test") -> Evidence:
    """Score a `split` of any shards with a finished run. The caller sees to it that the split is blind."""
    world, earlier = alone(), run.results()
    model = load_model(run.model_file).to(world.device)
    task, notes = matching_task(model.card, shards)
    rows = tested_rows(task, split)
    found = features(model.encoder, shards.read, rows, world, symmetric=True)
    test = score_rows(model, task, rows, found)
    val = None
    if trained_on(run, shards):
        val, trained = read_scores(run, "val"), run.config()
        task = refolded(task, trained.folds, trained.fold) if trained.folds else task
    return Evidence(
        run, model, task, test, found, val, earlier["calibration"], earlier["trained_with"], split, notes
    )


def trained_on(run: Run, shards: Shards) -> bool:
    return bool(run.results()["shards"] == shards.fingerprint)


def tested_rows(task: Task, split: str) -> Indices:
    splits = SPLITS if split == "all" else (split,)
    return np.sort(np.concatenate([task.rows(name) for name in splits]))
