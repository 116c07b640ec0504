"""All that the loop is told about what it trains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pandas as pd
from torch import Tensor, nn

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.engine import Weights
from embryo_dist.distributed.launch import Metrics


@dataclass(frozen=True, eq=False)
class Validation:
    score: float | None
    """What early stopping goes by. With None, the last epoch is kept."""
    metrics: Metrics
    predictions: pd.DataFrame | None = None
    """Saved as validation.csv if the epoch is kept."""


@dataclass(frozen=True, kw_only=True)
class TrainSpec:
    network: nn.Module
    """With whatever is not to be trained already frozen."""
    sampler: BatchSampler
    batches: Callable[[range], Iterator[Batch]]
    """This rank's batches of these steps."""
    transform: Callable[..., Tensor]
    """On the device, from a batch's inputs to the network's: `views` images for each sample."""
    views: int = 1
    loss: Callable[[Tensor, Tensor, slice], Tensor]
    """From all ranks' outputs and targets, and the rows that are this rank's, to its part of the loss."""
    lr: Callable[[int], float]
    optimizer: str = "adam"
    batchnorm: str = "global"
    validate: Callable[[Weights], Validation]
    patience: int = 1
    """How many epochs may pass without a better score."""
    constants: Metrics = field(default_factory=dict)
    """Logged with the loss."""
