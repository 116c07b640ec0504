"""All that the loop is told about what it trains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.engine import Weights
from embryo_dist.distributed.launch import Metrics
from embryo_dist.training.step import Objective


@dataclass(frozen=True, kw_only=True)
class Lesson:
    network: nn.Module
    """With whatever is not to be trained already frozen."""
    objective: Objective
    schedule: BatchSampler
    batches: Callable[[range], Iterator[Batch]]
    lr: Callable[[int], float]
    optimizer: str = "adam"
    batchnorm: str = "global"
    validate: Callable[[Weights], tuple[float | None, Metrics]]
    """From the network's weights to the score to stop on (None keeps the last epoch) and figures to log."""
    patience: int = 1
    """How many epochs may pass without a better score."""
    facts: Metrics = field(default_factory=dict)
    """Logged with every step line."""
