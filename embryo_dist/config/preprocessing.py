"""How frames became samples. Shards and models both store this, so that prediction repeats it."""

from typing import Literal

from embryo_dist.config.schema import record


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
    crop: Literal["detect", "none"] = "detect"
