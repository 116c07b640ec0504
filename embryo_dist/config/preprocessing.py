"""How frames became samples. Shards and models both store this, so that prediction repeats it."""

from dataclasses import field
from typing import Literal

from embryo_dist.config.schema import record

TOLERANCE = 1.0


@record
class Tiling:
    side: int
    """In pixels of the full-resolution image."""
    min_tissue: float
    max_tiles: int | None = None


@record
class Camera:
    """How a set's frames show its embryos. Diameters are shares of a frame's shorter side."""

    frame: tuple[int, int] | None
    """The height and width, if all frames have the same."""
    small: float
    usual: float
    large: float
    """The 2nd, 50th and 98th percentiles."""


@record
class Preprocessing:
    size: int
    """The side of a stored sample, in pixels."""
    channels: int
    colour: bool = False
    """Whether the channels are red, green and blue. Otherwise they are focal planes, rising."""
    planes: tuple[float, ...] = ()
    hpi: tuple[float, ...] = ()
    """The times that were asked for; empty where an embryo has one moment."""
    tolerance: float = TOLERANCE
    """How many hours a frame may lie from such a time."""
    bit_depth: int | None = None
    """How many bits of 16-bit files were said to be filled."""
    crop: Literal["detect", "none"] = "detect"
    window: float | None = None
    """The side of the crop as a share of the frame's shorter side, if not the paper's."""
    detector: str | None = None
    """The SHA-256 of the weights that found the embryos, if the built-in locator did not."""
    tiling: Tiling | None = None
    camera: Camera | None = field(default=None, repr=False)
    """By this, another camera's frames are known and cropped to match. Format 1 did not record it."""

    def window_at(self, hpi: float | None) -> float:
        """Payá et al. cut 280 px of 500 at 90 hpi and 300 px at 115 hpi; the nearer time decides."""
        return self.window or (280 if hpi is not None and hpi < (90 + 115) / 2 else 300) / 500
