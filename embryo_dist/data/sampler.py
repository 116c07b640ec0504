"""Who sees which sample when: a pure function of (seed, epoch, position), never of rank or worker."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from embryo_dist.data.augment import UNIFORMS, Uniforms
from embryo_dist.distributed.world import World


@dataclass(frozen=True)
class Chunk:
    """The part of a batch that goes through the network at once, and shares BatchNorm statistics."""

    size: int
    """Its samples on all ranks."""
    here: slice
    """Which of this rank's samples are in it."""


@dataclass(frozen=True)
class BatchSampler:
    samples: int
    batch_size: int
    chunk_size: int
    epochs: int
    seed: int
    world: World

    @property
    def steps_per_epoch(self) -> int:
        """Whole batches only. The samples left over are other ones in each epoch."""
        return self.samples // self.batch_size

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @cached_property
    def positions(self) -> list[NDArray[np.int64]]:
        """For each rank, the positions in a batch that it takes: its share of every chunk."""
        shares = [np.array_split(chunk, self.world.size) for chunk in self._chunked]
        return [np.concatenate(parts) for parts in zip(*shares, strict=True)]

    @cached_property
    def chunks(self) -> list[Chunk]:
        ends = np.cumsum(
            [0, *(self.world.counts(len(chunk))[self.world.rank] for chunk in self._chunked)]
        ).tolist()
        return [
            Chunk(len(chunk), slice(*ends[index : index + 2])) for index, chunk in enumerate(self._chunked)
        ]

    @property
    def _chunked(self) -> list[NDArray[np.int64]]:
        return np.split(np.arange(self.batch_size), range(self.chunk_size, self.batch_size, self.chunk_size))

    def batch(self, step: int) -> NDArray[np.int64]:
        """The samples of a step, by position."""
        epoch, index = divmod(step, self.steps_per_epoch)
        return _shuffled(self.samples, self.seed, epoch)[index * self.batch_size :][: self.batch_size]

    def uniforms(self, step: int, views: int) -> Uniforms:
        """[positions, views, UNIFORMS]: the step's stretch of one stream of numbers for the epoch."""
        epoch, index = divmod(step, self.steps_per_epoch)
        stream = np.random.PCG64([self.seed, epoch, 1]).advance(index * self.batch_size * views * UNIFORMS)
        return np.random.Generator(stream).random((self.batch_size, views, UNIFORMS))


@lru_cache(maxsize=2)
def _shuffled(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(samples)
