"""Options of `embed`."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, Location, record


def _name_or_path(model: object) -> object:
    """A word without a slash is left as it is, since it may be a backbone's name."""
    if isinstance(model, Path) or (isinstance(model, str) and "/" in model and os.path.exists(model)):
        return os.path.abspath(os.path.expanduser(model))
    return model


@record
class EmbedConfig:
    model: Annotated[str, BeforeValidator(_name_or_path), POSITIONAL]
    """A finished run, a model file, or a backbone as `train --backbone` takes it."""
    data: Location
    """The shards."""
    out: AbsolutePath
    """The folder for features.npy and samples.csv."""
    weights: AbsolutePath | None = None
    """A state dict to load in place of the backbone's published weights."""
    symmetric: bool = True
    """Take the mean over 8 flips and quarter turns, as scores do. Off, one view is taken."""
    devices: PositiveInt | None = None
    """Ranks. Default: one for each visible GPU, or one on CPU."""
