"""Options of `demo`."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from embryo_dist.config.schema import AbsolutePath, record
from embryo_dist.config.tracking import TrackingOptions


@record
class DemoConfig(TrackingOptions):
    out: AbsolutePath
    """The folder for the synthetic frames and labels, the shards and the run."""
    patients: Annotated[int, Field(ge=10, le=10_000)] = 120
    """How many patients to simulate. Each has about five embryos."""
    epochs: PositiveInt = 16
    """How long to train."""
    seed: NonNegativeInt = 0
    """Decides the embryos, their split and the training."""
