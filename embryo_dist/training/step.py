"""One training step. The CPU, an eager GPU and a CUDA graph all run this same function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler, Chunk
from embryo_dist.distributed.batchnorm import BatchCounts
from embryo_dist.distributed.collectives import gather
from embryo_dist.distributed.engine import Engine


@dataclass(frozen=True)
class Objective:
    views: int
    """How many views are made of each sample."""
    augment: Callable[[Tensor, Tensor], Tensor]
    """From a batch's pixels and draws to the network's input."""
    loss: Callable[[Tensor, Tensor, slice], Tensor]
    """From all ranks' outputs and targets, and the rows that are this rank's, to its part of the loss."""


@dataclass(frozen=True)
class Step:
    network: nn.Module
    engine: Engine
    objective: Objective
    schedule: BatchSampler
    batch_counts: BatchCounts

    def __call__(self, batch: Batch) -> Tensor:
        """Update the weights. Returns this rank's part of the loss, and the spread of all outputs."""
        *earlier, final = chunks = self.schedule.chunks
        if not earlier:
            loss, spread = self._loss(self._forward(batch, final), batch.targets)
            self.engine.backward(loss * self.schedule.world.size, last=True)  # The engine averages.
            return torch.stack([loss.detach(), spread])

        # The gradient cache (Gao et al. 2021): find the gradient of the whole batch's outputs first,
        # then run each chunk again to carry its part of that gradient back to the weights.
        with torch.no_grad(), statistics_kept(self.network):
            outputs = [self._forward(batch, chunk) for chunk in chunks]
        loss, spread = self._loss(torch.cat([output.requires_grad_() for output in outputs]), batch.targets)
        gradients = torch.autograd.grad(loss * self.schedule.world.size, outputs)
        for chunk, gradient in zip(chunks, gradients, strict=True):
            self.engine.backward((self._forward(batch, chunk) * gradient).sum(), last=chunk is final)
        return torch.stack([loss.detach(), spread])

    def _forward(self, batch: Batch, chunk: Chunk) -> Tensor:
        self.schedule.world.watchdog.beat()
        images = self.objective.augment(*take_chunk(batch, chunk, self.batch_counts))
        return self.engine.forward(images, last=chunk is self.schedule.chunks[-1])[: self.batch_counts.here]

    def _loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        counts = [len(positions) * self.objective.views for positions in self.schedule.positions]
        start = sum(counts[: self.schedule.world.rank])
        everyone = gather(outputs, counts)
        spread = F.normalize(everyone.detach(), dim=1).var(0, correction=0).sum()  # 0 when collapsed
        return self.objective.loss(everyone, targets, slice(start, start + len(outputs))), spread


def take_chunk(batch: Batch, chunk: Chunk, batch_counts: BatchCounts) -> tuple[Tensor, Tensor]:
    """This rank's pixels and draws of a chunk. It also tells `batch_counts` how many views they make."""
    pixels, draws, views = batch.pixels[chunk.here], batch.draws[chunk.here], batch.draws.shape[1]
    batch_counts.here, batch_counts.everywhere, batch_counts.blanks = (
        len(pixels) * views,
        chunk.size * views,
        views,
    )
    if not len(pixels):  # A rank with no samples still has to join every collective.
        return pixels.new_zeros(1, *pixels.shape[1:]), draws.new_zeros(1, *draws.shape[1:])
    return pixels, draws


@contextmanager
def statistics_kept(network: nn.Module) -> Iterator[None]:
    """Undo what forward passes in the block do to BatchNorm's running statistics."""
    before = [(buffer, buffer.clone()) for buffer in network.buffers()]
    yield
    for buffer, value in before:
        buffer.copy_(value)
