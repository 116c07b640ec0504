"""Cross-entropy, with all classes weighted alike: the baseline of Payá et al."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from embryo_dist.config.training import Recipe
from embryo_dist.methods.method import Method


class CrossEntropy(Method):
    epochs = 20

    def __init__(self, recipe: Recipe, labels: NDArray[np.int64] | None, device: torch.device) -> None:
        assert labels is not None
        counts = torch.from_numpy(np.bincount(labels)).to(device)
        self.class_weights = len(labels) / len(counts) / counts
        self.constants = {"chance_loss": math.log(len(counts))}

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        return nn.Linear(width, len(self.class_weights))

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        return F.cross_entropy(outputs, labels, self.class_weights, reduction="none")[mine].sum() / len(
            labels
        )

    def lr_factor(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


METHOD = CrossEntropy
