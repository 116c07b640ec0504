"""Options for Weights & Biases."""

from typing import Literal

from embryo_dist.config.schema import record


@record
class TrackingOptions:
    wandb: Literal["offline", "online", "disabled"] = "offline"
    """Where W&B logs to: the run folder alone, its server too, or nowhere."""
    wandb_group: str | None = None
    """The W&B group of this run."""
