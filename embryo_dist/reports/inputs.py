"""What a report is made from, and how to get it from finished models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from embryo_dist.data.task import Task
from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.selection import Selection
from embryo_dist.inference.ensemble import open_models
from embryo_dist.inference.outliers import excess
from embryo_dist.models.feature_cache import cached_features
from embryo_dist.models.saved import Model
from embryo_dist.targets.scores import Scores, mean_scores

OUT_OF_FOLD = "out_of_fold"


@dataclass(frozen=True, eq=False)
class Recalibrated:
    before: Scores
    scale: float
    """What the logits were multiplied by."""


@dataclass(frozen=True, eq=False)
class ReportInputs:
    selections: Sequence[Selection]
    """For each of `models`. The first one's task and split are the report's."""
    models: Sequence[Model]
    """One, or the folds of a cross-validation."""
    test: list[Scores]
    """For each target, of the same samples. Out of fold, their column `fold_` names their folds."""
    val: list[Scores] | None
    """Only for one run on its own shards."""
    features: Tensor | None
    """Those of `test`, if they are of one encoder."""
    outliers: int | None
    """How many of `test` would get no score from `predict`. None if the models have no limits."""
    recalibrated: Mapping[int, Recalibrated] = field(default_factory=dict)
    """By index, the targets whose `test` is cross-fitted after a recalibration."""

    @property
    def key(self) -> str:
        """Under which results.json has the metrics of `test`."""
        return OUT_OF_FOLD if self.selections[0].split == OUT_OF_FOLD else "test"

    def about_outliers(self) -> dict[str, Any] | None:
        count = len(self.test[0])
        return (
            None
            if self.outliers is None
            else {"embryos": self.outliers, "share": self.outliers / count if count else None}
        )

    def calibration(self, index: int) -> dict[str, Any]:
        """What was done to calibrate a target: that of the first model that is not calibrated, if any."""
        if change := self.recalibrated.get(index):
            return {"fitted": True, "temperature": 1 / change.scale, "reason": None}
        records: list[dict[str, Any]] = []
        for selection, target in zip(
            self.selections, (model.card.targets[index] for model in self.models), strict=True
        ):
            reason = None if target.calibrated else "the model had too little validation data"
            unknown = {"fitted": target.calibrated, "temperature": None, "reason": reason}
            run = selection.source.run
            records.append(run.provenance()["calibration"][target.name] if run else unknown)
        record = min(records, key=lambda each: each["fitted"])
        return dict(record if len(records) == 1 else record | {"temperature": None})


def gather_inputs(
    selections: Sequence[Selection],
    models: Sequence[Model] | None = None,
    features: Mapping[str, Tensor] | None = None,
) -> ReportInputs:
    """Score one model, or an ensemble. `train` has its model, and the `features` of each split, at hand."""
    first, task = selections[0], selections[0].task
    models = models or open_models([each.source for each in selections], alone().device)

    def of(split: str) -> list[Tensor]:
        return [features[split]] if features else encode_rows(models, task, split)

    own = len(models) == 1 and first.source.run_on(task.shards.fingerprint)
    val = models[0].scores(of("val")[0], task.samples(task.rows("val"))) if own else None
    return scored_inputs(selections, models, of(first.split), val)


def encode_rows(models: Sequence[Model], task: Task, split: str) -> list[Tensor]:
    """Each model's features. An encoder that several share runs once."""
    found = {
        encoder: cached_features(encoder, task.shards, task.rows(split), alone(), symmetric=True)
        for encoder in dict.fromkeys(model.encoder for model in models)
    }
    return [found[model.encoder] for model in models]


def scored_inputs(
    selections: Sequence[Selection],
    models: Sequence[Model],
    features: Sequence[Tensor],
    val: list[Scores] | None = None,
) -> ReportInputs:
    task = selections[0].task
    rows, pairs = task.rows(selections[0].split), list(zip(models, features, strict=True))
    each = [model.scores(found, task.samples(rows)) for model, found in pairs]
    excesses = [
        excess(model.summary, task.shards.read, rows, found) for model, found in pairs if model.summary
    ]
    outliers = int((torch.stack(excesses).mean(0) > 1).sum()) if excesses else None
    test = [mean_scores(members) for members in zip(*each, strict=True)]
    return ReportInputs(selections, models, test, val, features[0], outliers)
