"""What a report is made from, and how to get it from a finished model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.selection import Selection
from embryo_dist.inference.outliers import excess
from embryo_dist.models.feature_cache import cached_features
from embryo_dist.models.saved import Model, load_model
from embryo_dist.targets.scores import Scores


@dataclass(frozen=True, eq=False)
class ReportInputs:
    selection: Selection
    model: Model
    test: list[Scores]
    """For each target."""
    features: Tensor
    """Those of `test`."""
    val: list[Scores] | None
    """None on shards other than the run's own."""

    def outliers(self) -> dict[str, Any] | None:
        """How many of `test` would get no score from `predict`. None if the model has no limits."""
        if not self.model.summary:
            return None
        rows, read = self.test[0].samples.index.to_numpy(), self.selection.task.shards.read
        count = int((excess(self.model.summary, read, rows, self.features) > 1).sum())
        return {"embryos": count, "share": count / len(rows) if len(rows) else None}


def gather_inputs(
    selection: Selection, model: Model | None = None, features: Mapping[str, Tensor] | None = None
) -> ReportInputs:
    """`train` has the `model`, and the `features` of each split, at hand."""
    source, task, world = selection.source, selection.task, alone()
    model = model or load_model(source.file).to(world.device)
    splits = [selection.split, *["val"] * bool(source.run_on(task.shards.fingerprint))]
    features = features or {
        split: cached_features(model.encoder, task.shards, task.rows(split), world, symmetric=True)
        for split in splits
    }
    scores = {split: model.scores(features[split], task.samples(task.rows(split))) for split in splits}
    return ReportInputs(
        selection, model, scores[selection.split], features[selection.split], scores.get("val")
    )
