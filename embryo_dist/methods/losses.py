"""The losses. Each rank sums over its own rows of the gathered batch; the ranks' parts add up to the mean."""

from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from embryo_dist.distributed.collectives import gather, sum_over_ranks

SIMILARITIES_AT_ONCE = 2**24


def supcon(
    outputs: Tensor,
    labels: Tensor,
    mine: slice,
    *,
    temperature: float,
    classes: int,
    affinity: Tensor | None = None,
    blank: Tensor | None = None,
) -> Tensor:
    """Supervised contrastive loss (Khosla et al.), averaged over the anchors i that have a positive:

        log Σ_{a ≠ i} exp(z_i · z_a / τ)  -  mean over positives p of z_i · z_p / τ

    `outputs` [views, width] and `labels` [views] cover all ranks, and `mine` picks this rank's anchors.
    When each embryo is a class of its own, this is SimCLR's NT-Xent. With an `affinity` [classes, classes],
    the mean is over all other views, each weighted by its class's affinity to the anchor's.
    Views that are `blank` [views] repel nothing. Give their class no affinity, and they have no part at all.
    """
    z = F.normalize(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), dim=1)

    # The positives' sum is their class's sum less the anchor, so no views × views mask is needed.
    class_sums = z.new_zeros(classes, z.shape[1]).index_add(0, labels, z)
    counts = z.new_zeros(classes).index_add(0, labels, z.new_ones(len(z)))
    if affinity is not None:
        class_sums, counts = affinity.to(z.dtype) @ class_sums, affinity.to(z.dtype) @ counts
    positives = counts[labels] - 1
    anchors = positives > 1e-4
    attraction = (
        (z * (class_sums.index_select(0, labels) - z)).sum(1) / positives.where(anchors, 1) / temperature
    )

    losses = _repulsion(z, mine, temperature, blank) - attraction[mine]
    return losses.where(anchors[mine], 0).sum() / anchors.sum().clamp_min(1)


class SupConLoss(nn.Module):
    """`supcon` for a loop of your own: `outputs` [views, width] and `labels` [views], of any numbers.

    If a process group exists, every rank must call it, with as many views as it has. All get the loss of the
    whole batch, and DDP's mean of their gradients is the gradient that one process would find.
    """

    def __init__(self, temperature: float = 0.1) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"The temperature must be positive, not {temperature}.")
        self.temperature = temperature

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if outputs.ndim != 2 or labels.shape != outputs.shape[:1]:
            raise ValueError(
                f"Outputs should be [views, width] and labels [views], not {list(outputs.shape)} and "
                f"{list(labels.shape)}: concatenate the views, and repeat their labels."
            )
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        counts = gather(torch.tensor([[len(labels)]], device=outputs.device), [1] * ranks).flatten().tolist()
        mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        values, labels = (
            gather(labels.to(outputs.device)[:, None], counts).flatten().unique(return_inverse=True)
        )
        with torch.autocast(outputs.device.type, enabled=False):
            outputs = gather(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), counts)
            part = supcon(outputs, labels, mine, temperature=self.temperature, classes=len(values))
        # Every rank's backward pass goes through this sum, which makes up for DDP's division by the ranks.
        return sum_over_ranks(part)


def _repulsion(z: Tensor, mine: slice, temperature: float, blank: Tensor | None) -> Tensor:
    """The log-sum-exp of each anchor. A large batch goes in blocks, which the backward pass recomputes."""

    def block(z: Tensor, start: int, stop: int) -> Tensor:
        similarities = (z[start:stop] / temperature) @ z.T
        similarities.diagonal(start).fill_(torch.finfo(z.dtype).min)
        if blank is not None:
            similarities.masked_fill_(blank, torch.finfo(z.dtype).min)
        return similarities.logsumexp(1)

    height = max(SIMILARITIES_AT_ONCE // len(z), 1)
    if mine.stop - mine.start <= height:
        return block(z, mine.start, mine.stop)
    recomputed = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
    bounds = [*range(mine.start, mine.stop, height), mine.stop]
    return torch.cat([recomputed(z, start, stop) for start, stop in pairwise(bounds)])
