"""A rank's batches, from the schedule and the store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embryo_dist.data.augment import Numbers
from embryo_dist.data.pixels import Resident, Rows, Store, send
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.threads import read_ahead

if TYPE_CHECKING:
    from embryo_dist.data.pipeline import Transforms

READERS, WINDOW = 4, 8


class Batch(NamedTuple):
    pixels: Tensor
    """This rank's samples, uint8 [samples, size, size, channels], or the views that the host made of them."""
    draws: Tensor
    """How the device is to augment them, [samples, views, columns]."""
    targets: Tensor
    """One for each view of every rank, in rank order: all ranks know them, so they need no gathering."""


@dataclass(frozen=True, eq=False)
class Loader:
    schedule: BatchSampler
    store: Store
    rows: Rows
    labels: NDArray[np.int64] | None
    """Without labels, each sample is a class of its own."""
    views: int
    draw: Callable[[Numbers], Numbers]
    transforms: "Transforms | None" = None

    def __call__(self, steps: range) -> Iterator[Batch]:
        if isinstance(self.store, Resident):
            batches: Iterator[Batch] = map(self._batch, steps)
        else:
            batches = read_ahead(self._batch, steps, threads=READERS, window=WINDOW)
        for batch in batches:
            yield Batch(*(send(tensor, self.schedule.world.device) for tensor in batch))

    def _batch(self, step: int) -> Batch:
        samples, positions = self.schedule.batch(step), self.schedule.positions
        everyone, mine = np.concatenate(positions), positions[self.schedule.world.rank]
        targets = everyone if self.labels is None else self.labels[samples[everyone]]
        pixels = self.store.read(self.rows[samples[mine]])
        uniforms = self.schedule.uniforms(step, self.views)[mine]
        if self.transforms is not None:
            from embryo_dist.data.pipeline import make_views

            pixels = torch.from_numpy(make_views(self.transforms, pixels.numpy(), uniforms))
        draws = torch.tensor(
            self.draw(uniforms.reshape(-1, uniforms.shape[2])), dtype=torch.get_default_dtype()
        )
        return Batch(
            pixels, draws.unflatten(0, uniforms.shape[:2]), torch.from_numpy(targets.repeat(self.views))
        )
