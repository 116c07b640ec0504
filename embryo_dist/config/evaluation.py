"""Options of `evaluate`, `predict` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, Location, record
from embryo_dist.config.shards import SourceOptions, Words
from embryo_dist.errors import UserError


@record
class ReportOptions:
    subgroups: Words = ()
    """Label columns to break the results down by, such as a clinic or an age."""
    against: Words = ()
    """Columns to compare the model with: numbers, letters, Gardner grades, or COLUMN=BEST,...,WORST."""
    raters: Words = ()
    """Columns of other graders' labels, to report agreement with. With several tasks, TASK=COLUMN, unless
    the column holds Gardner grades."""
    aggregate: str | None = None
    """Also report on the mean score of the samples that share this column's value: `slide`, for tiles."""
    unrelated_ids: bool = False
    """Declare that patient ids in these shards match those that a model has seen only by coincidence."""


@record
class EvaluateConfig(ReportOptions):
    runs: Annotated[tuple[AbsolutePath, ...], POSITIONAL] = ()
    """Finished runs, cross-validations or model files. Several, of one task, are shown side by side."""
    data: Location | None = None
    """The shards to report on. Default: those that the first run trained on."""
    split: Literal["auto", "test", "all"] = "auto"
    """Which embryos to report on. `auto` is all of them, in shards that are new to the models."""
    where: Words = ()
    """COLUMN=VALUE, or COLUMN=VALUE,VALUE for either: report only on the embryos that meet all of these."""
    recalibrate: bool = False
    """Write a copy of the model that is calibrated on these embryos, with a cross-fitted report on it."""
    sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = None
    """With --recalibrate and two classes, set the threshold that finds this share of the positives.
    Default: the model's own --sensitivity, if it had one."""
    out: AbsolutePath | None = None
    """Where to write. Default: the run itself on its own shards, else in evaluations/ beside the model."""

    def __post_init__(self) -> None:
        _check_runs(self.runs)
        check_conditions(self.where)
        if self.sensitivity and not self.recalibrate:
            raise UserError("--sensitivity sets a new threshold, which makes a new model: add --recalibrate.")
        if self.recalibrate and len(self.runs) > 1:
            raise UserError(
                "--recalibrate takes one run, cross-validation or model file: name one at a time."
            )


@record
class PredictConfig(SourceOptions):
    runs: Annotated[tuple[AbsolutePath, ...], POSITIONAL] = ()
    """Runs, cross-validations or model files. Those of one task form an ensemble; two tasks, a cascade."""
    out: AbsolutePath
    """The table of scores, a .csv file."""
    gradcam: AbsolutePath | None = None
    """A folder in which to write a Grad-CAM picture of each embryo."""
    hpi: float | None = None
    """When frames that have no time were taken. A model of one time does not score them without it."""
    score_all: bool = False
    """Score embryos that are unlike the training images, or of an unknown time, too. `reason` marks them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_runs(self.runs)
        if self.out.suffix.lower() != ".csv":
            raise UserError(
                f"--out names the table of scores, so it ends in .csv, which {self.out} does not."
            )


@record
class ExportConfig:
    run: Annotated[AbsolutePath, POSITIONAL]
    """A finished run, cross-validation or model file."""
    out: AbsolutePath
    """The folder for model.onnx and model.json, or for the encoder."""
    encoder: bool = False
    """Write the bare encoder in place of ONNX, as a folder that timm (or transformers) loads."""


def check_conditions(where: tuple[str, ...]) -> None:
    for condition in where:
        if "=" not in condition:
            raise UserError(f"--where {condition} should be COLUMN=VALUE.")


def _check_runs(runs: tuple[Path, ...]) -> None:
    if not runs:
        raise UserError("Name a run, the --out of a `train`, before the options.")
    if len({run.resolve() for run in runs}) < len(runs):
        raise UserError("A run is named twice: name each once.")
