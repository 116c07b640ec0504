"""Supervised contrastive learning, as Payá et al. use it."""

import math
from collections.abc import Callable, Sequence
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
        # A view with no label is of one more class. It might be of any, so it neither attracts nor repels.
        self.affinities = [torch.tensor(np.pad(each.affinity, (0, 1)), device=device) for each in targets]
        self.labelled = [each.counts.sum() / len(each.indices) for each in targets]
        views = [max(self.views * recipe.batch_size * share, 2) for share in self.labelled or [1]]
        unlike = [1 - np.square(each.counts / each.counts.sum()).sum() for each in targets] or [1]
        self.constants = {
            "chance_loss": fmean(math.log(count - 1) for count in views),
            "negatives": round(fmean((np.array(views) - self.views) * unlike)),
        }

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        return HEADS[self.recipe.head](width, features, self.recipe.seed)

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        """The mean over the targets."""
        temperature, losses = self.recipe.temperature, []
        for levels, affinity, share in zip(labels.T, self.affinities, self.labelled, strict=True):
            classes = len(affinity)
            blank = levels == classes - 1 if share < 1 else None
            losses.append(
                supcon(
                    outputs,
                    levels,
                    mine,
                    temperature=temperature,
                    classes=classes,
                    affinity=affinity,
                    blank=blank,
                )
            )
        return torch.stack(losses).mean()


METHOD = SupCon
