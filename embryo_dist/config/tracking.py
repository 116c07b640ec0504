"""Options for Weights & Biases."""

from typing import Literal

from embryo_dist.config.schema import AbsolutePath, record


@record
class WandbProject:
    wandb_project: str = "embryo-dist"
    """The W&B project."""
    wandb_entity: str | None = None
    """The W&B user or team that owns the project. Default: your account's."""


@record
class TrackingOptions(WandbProject):
    wandb: Literal["offline", "online", "disabled"] = "offline"
    """Where W&B logs to: the run folder alone, its server too, or nowhere."""
    wandb_group: str | None = None
    """The W&B group of this run."""
    wandb_upload: tuple[Literal["predictions", "report", "model"], ...] = ()
    """Files to give W&B too: `predictions` and `report` hold embryo ids and images, `model` the weights."""


@record
class DashboardConfig(WandbProject):
    out: AbsolutePath | None = None
    """Write the workspaces into this folder as JSON, and contact no server."""
