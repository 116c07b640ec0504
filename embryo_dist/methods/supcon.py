"""Supervised contrastive learning, as Payá et al. use it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist.config.training import Recipe
from embryo_dist.methods.losses import supcon
from embryo_dist.methods.method import Method
from embryo_dist.models.heads import HEADS
from embryo_dist.targets.target import Levels


class SupCon(Method):
    views = 2

    def __init__(self, recipe: Recipe, targets: Sequence[Levels], device: torch.device) -> None:
        assert recipe.batch_size
        self.recipe = recipe
        # A view with no label is of one more class, which attracts nothing.
        self.affinities = [torch.tensor(np.pad(each.affinity, (0, 1)), device=device) for each in targets]
        alike = [np.square(each.counts / len(each.indices)).sum() for each in targets]
        self.constants = {
            "chance_loss": math.log(self.views * recipe.batch_size - 1),
            "negatives": round(self.views * (recipe.batch_size - 1) * (1 - fmean(alike or [0]))),
        }

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        return HEADS[self.recipe.head](width, features, self.recipe.seed)

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        """The mean over the targets."""
        loss = partial(supcon, outputs, mine=mine, temperature=self.recipe.temperature)
        return torch.stack([
            loss(labels[:, index], classes=len(affinity), affinity=affinity)
            for index, affinity in enumerate(self.affinities)
        ]).mean()  # fmt: skip


METHOD = SupCon
