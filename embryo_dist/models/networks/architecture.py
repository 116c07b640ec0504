"""What a saved model keeps of a published network, so that it opens without the hub or the folder."""

from dataclasses import field
from typing import Any, Literal

from embryo_dist.config.schema import record


@record
class Architecture:
    library: Literal["timm", "transformers"]
    name: str
    """timm's `architecture`, or transformers' `model_type`."""
    arguments: dict[str, Any] = field(hash=False)
    """Of `timm.create_model`, or of the transformers config."""
    pretrained_cfg: dict[str, Any] = field(hash=False)
    """As in timm: the inputs' `mean` and `std`, and what else it takes to load the weights."""
