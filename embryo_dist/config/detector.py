"""Options of `shards detector`."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from embryo_dist.config.schema import AbsolutePath, record
from embryo_dist.errors import UserError


@record
class DetectorConfig:
    images: AbsolutePath
    """Frames to learn from, in any form that `shards build` reads."""
    out: AbsolutePath
    """The folder for the detector."""
    pattern: str | None = None
    """What the end of each image's path says, as in `shards build`."""
    boxes: AbsolutePath | None = None
    """A table of `image` (a path within --images) and `x`, `y`, `diameter` or `left`, `top`, `right`,
    `bottom`, blank for an empty well. Default: the built-in locator's confident answers."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of a 16-bit file the camera fills, as in `shards build`."""
    epochs: PositiveInt = 10
    """How long to train. An epoch is 100 steps, however many frames there are."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the embryos held out and the augmentation."""

    def __post_init__(self) -> None:
        if self.boxes and self.pattern:
            raise UserError("The table of --boxes names its images itself: leave out --pattern.")
