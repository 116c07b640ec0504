"""Supervised contrastive learning, as Payá et al. use it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from embryo_dist.config.training import Recipe
from embryo_dist.methods.losses import supcon
from embryo_dist.methods.method import Method
from embryo_dist.models.heads import HEADS


class SupCon(Method):
    views = 2

    def __init__(self, recipe: Recipe, labels: NDArray[np.int64] | None, device: torch.device) -> None:
        assert recipe.batch_size
        self.recipe = recipe
        self.classes = recipe.batch_size if labels is None else int(labels.max()) + 1
        alike = 0 if labels is None else float(np.square(np.bincount(labels) / len(labels)).sum())
        self.constants = {
            "chance_loss": math.log(self.views * recipe.batch_size - 1),
            "negatives": round(self.views * (recipe.batch_size - 1) * (1 - alike)),
        }

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        return HEADS[self.recipe.head](width, features, self.recipe.seed)

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        return supcon(outputs, labels, mine, temperature=self.recipe.temperature, classes=self.classes)


METHOD = SupCon
