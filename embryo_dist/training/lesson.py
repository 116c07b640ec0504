"""All that the loop is told about what it trains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from embryo_dist.distributed.engine import Weights
from embryo_dist.distributed.launch import Line
from embryo_dist.training.batches import Batch
from embryo_dist.training.schedule import Schedule
from embryo_dist.training.step import Objective


@dataclass(frozen=True, kw_only=True)
class Lesson:
    network: nn.Module
    """With whatever is not to be trained already frozen."""
    objective: Objective
    schedule: Schedule
    batches: Callable[[range], Iterator[Batch]]
    lr: Callable[[int], float]
    optimizer: str = "adam"
    batchnorm: str = "global"
    validate: Callable[[Weights], tuple[float | None, Line]]
    """From the network's weights to the score to stop on (None keeps the last epoch) and figures to log."""
    patience: int = 1
    """How many epochs may pass without a better score."""
    facts: Line = field(default_factory=dict)
    """Logged with every step line."""
