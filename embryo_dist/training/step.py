"""One training step. The CPU, an eager GPU and a CUDA graph all run this same function."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import Chunk
from embryo_dist.distributed.batchnorm import BatchCounts
from embryo_dist.distributed.collectives import gather
from embryo_dist.distributed.engine import Engine
from embryo_dist.training.spec import TrainSpec


@dataclass(frozen=True)
class Step:
    spec: TrainSpec
    engine: Engine
    counts: BatchCounts

    def __call__(self, batch: Batch) -> Tensor:
        """Update the weights. Returns this rank's part of the loss, and the spread of all outputs."""
        *earlier, final = chunks = self.spec.sampler.chunks
        ranks = self.spec.sampler.world.size
        if not earlier:
            loss, spread = self._loss(self._forward(batch, final), batch.targets)
            self.engine.backward(loss * ranks, last=True)  # The engine averages.
            return torch.stack([loss.detach(), spread])

        # The gradient cache (Gao et al. 2021): find the gradient of the whole batch's outputs first,
        # then run each chunk again to carry its part of that gradient back to the weights.
        with torch.no_grad(), statistics_kept(self.spec.network):
            outputs = [self._forward(batch, chunk) for chunk in chunks]
        loss, spread = self._loss(torch.cat([output.requires_grad_() for output in outputs]), batch.targets)
        gradients = torch.autograd.grad(loss * ranks, outputs)
        for chunk, gradient in zip(chunks, gradients, strict=True):
            self.engine.backward((self._forward(batch, chunk) * gradient).sum(), last=chunk is final)
        return torch.stack([loss.detach(), spread])

    def _forward(self, batch: Batch, chunk: Chunk) -> Tensor:
        self.spec.sampler.world.watchdog.beat()
        images = self.spec.transform(*take_chunk(batch, chunk, self.spec.views, self.counts))
        return self.engine.forward(images, last=chunk is self.spec.sampler.chunks[-1])[: self.counts.here]

    def _loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        sizes = [len(positions) * self.spec.views for positions in self.spec.sampler.positions]
        start = sum(sizes[: self.spec.sampler.world.rank])
        everyone = gather(outputs, sizes)
        spread = F.normalize(everyone.detach(), dim=1).var(0, correction=0).sum()  # 0 when collapsed
        return self.spec.loss(everyone, targets, slice(start, start + len(outputs))), spread


def take_chunk(batch: Batch, chunk: Chunk, views: int, counts: BatchCounts) -> list[Tensor]:
    """This rank's inputs of a chunk. It also tells `counts` how many views they make."""
    inputs = [tensor[chunk.here] for tensor in batch.inputs]
    counts.here, counts.everywhere, counts.blanks = len(inputs[0]) * views, chunk.size * views, views
    # A rank with no samples still has to join every collective.
    return inputs if counts.here else [tensor.new_zeros(1, *tensor.shape[1:]) for tensor in inputs]


@contextmanager
def statistics_kept(network: nn.Module) -> Iterator[None]:
    """Undo what forward passes in the block do to BatchNorm's running statistics."""
    before = [(buffer, buffer.clone()) for buffer in network.buffers()]
    yield
    for buffer, value in before:
        buffer.copy_(value)
