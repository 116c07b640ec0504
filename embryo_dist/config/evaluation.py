"""Options of `evaluate`, `predict` and `export`."""

from typing import Annotated, Literal

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, Location, record


@record
class ReportOptions:
    subgroups: tuple[str, ...] = ()
    """Label columns to break the results down by, such as a clinic or an age."""
    against: tuple[str, ...] = ()
    """Columns to compare the model with: numbers, letters or Gardner grades, or else COLUMN=BEST,...,WORST."""
    aggregate: str | None = None
    """Also report on the mean score of the samples that share this column's value: `slide`, for tiles."""
    unrelated_ids: bool = False
    """Declare that patient ids in these shards match those that a model has seen only by coincidence."""


@record
class EvaluateConfig(ReportOptions):
    runs: Annotated[tuple[AbsolutePath, ...], POSITIONAL]
    """Finished runs. Several, of one task, are shown side by side."""
    data: Location | None = None
    """The shards to report on. Default: those that the first run trained on."""
    split: Literal["auto", "test", "all"] = "auto"
    """Which embryos to report on. `auto` is all of them if no run has seen any of their patients."""
    out: AbsolutePath | None = None
    """Where to write. Default: the run itself on its own shards, else a folder in its evaluations/."""


@record
class ExportConfig:
    run: Annotated[AbsolutePath, POSITIONAL]
    """A finished run, or its model.safetensors."""
    out: AbsolutePath
    """The folder for model.onnx and model.json."""
