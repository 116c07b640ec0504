"""What a report is made from, and how to get it again from a finished model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from embryo_dist.data.task import Task
from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.scores import Scores, read_scores, score_rows
from embryo_dist.evaluation.selection import Selection
from embryo_dist.inference.outliers import excess
from embryo_dist.models.features import features
from embryo_dist.models.saved import Model, load_model
from embryo_dist.runs import ModelSource


@dataclass(frozen=True, eq=False)
class ReportInputs:
    source: ModelSource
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


def gather_inputs(selection: Selection) -> ReportInputs:
    source, task, world = selection.source, selection.task, alone()
    model, rows = load_model(source.file).to(world.device), task.rows(selection.split)
    found = features(model.encoder, task.shards.read, rows, world, symmetric=True)
    test, val = score_rows(model, task, rows, found), None
    if home := source.run_on(task.shards.fingerprint):
        val = read_scores(home, "val")
        val = val.take(val.samples["embryo"].isin(task.shards.samples["embryo"][task.rows("val")]).to_numpy())
    if source.run:
        calibration, versions = (source.run.results()[key] for key in ("calibration", "trained_with"))
    else:
        reason = None if model.card.calibrated else "the model had too little validation data"
        calibration, versions = {"fitted": model.card.calibrated, "temperature": None, "reason": reason}, {}
    return ReportInputs(
        source, model, task, test, found, val, calibration, versions, selection.split, selection.notes
    )
