"""The losses. Each rank sums over its own rows of the gathered batch; the ranks' parts add up to the mean."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

SIMILARITIES_AT_ONCE = 2**24


def supcon(outputs: Tensor, labels: Tensor, mine: slice, *, temperature: float, classes: int) -> Tensor:
    """Supervised contrastive loss (Khosla et al.), averaged over the anchors i that have a positive:

        log Σ_{a ≠ i} exp(z_i · z_a / τ)  -  mean over positives p of z_i · z_p / τ

    `outputs` [views, width] and `labels` [views] cover all ranks, and `mine` picks this rank's anchors.
    When each embryo is a class of its own, this is SimCLR's NT-Xent.
    """
    z = F.normalize(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), dim=1)

    # The positives' sum is their class's sum less the anchor, so no views × views mask is needed.
    class_sums = z.new_zeros(classes, z.shape[1]).index_add(0, labels, z)
    positives = z.new_zeros(classes).index_add(0, labels, z.new_ones(len(z)))[labels] - 1
    attraction = (z * (class_sums.index_select(0, labels) - z)).sum(1) / positives.clamp_min(1) / temperature

    anchors = positives > 0
    losses = _repulsion(z, mine, temperature) - attraction[mine]
    return (losses * anchors[mine]).sum() / anchors.sum().clamp_min(1)


def _repulsion(z: Tensor, mine: slice, temperature: float) -> Tensor:
    """The log-sum-exp of each anchor. A large batch goes in blocks, which the backward pass recomputes."""

    def block(z: Tensor, start: int, stop: int) -> Tensor:
        similarities = (z[start:stop] / temperature) @ z.T
        similarities.diagonal(start).fill_(torch.finfo(z.dtype).min)
        return similarities.logsumexp(1)

    height = max(SIMILARITIES_AT_ONCE // len(z), 1)
    if mine.stop - mine.start <= height:
        return block(z, mine.start, mine.stop)
    recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
    bounds = [*range(mine.start, mine.stop, height), mine.stop]
    return torch.cat([recomputed(z, start, stop) for start, stop in pairwise(bounds)])


def cross_entropy(outputs: Tensor, labels: Tensor, mine: slice, *, class_weights: Tensor) -> Tensor:
    losses = F.cross_entropy(outputs, labels, class_weights, reduction="none")
    return losses[mine].sum() / len(labels)
