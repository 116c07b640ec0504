"""Cross-entropy, with all classes weighted alike: the baseline of Payá et al."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist.config.training import Recipe
from embryo_dist.methods.method import Method
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.target import Levels


class CrossEntropy(Method):
    epochs = 20

    def __init__(self, recipe: Recipe, targets: Sequence[Levels], device: torch.device) -> None:
        self.weights = [
            torch.tensor(_weights(each), dtype=torch.get_default_dtype(), device=device) for each in targets
        ]
        self.widths = [len(each.affinity) for each in targets]
        self.constants = {"chance_loss": fmean(map(math.log, self.widths))}

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        return nn.Linear(width, sum(self.widths))

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        """The mean over the targets."""
        each = zip(outputs[mine].split(self.widths, 1), labels[mine].T, self.weights, strict=True)
        losses = [-(weights[levels] * logits.log_softmax(1)).sum() for logits, levels, weights in each]
        return torch.stack(losses).mean() / len(labels)

    def lr_factor(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


def _weights(target: Levels) -> Floats:
    """For each level, and last for no label, the weight of each logit. Ordered levels share theirs out."""
    balance = len(target.indices) / np.count_nonzero(target.counts) / target.counts.clip(min=1)
    return np.pad(target.affinity * (balance / target.affinity.sum(1))[:, None], ((0, 1), (0, 0)))


METHOD = CrossEntropy
