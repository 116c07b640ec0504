"""A rank's batches: the sampler's rows, their pixels and labels, and how to augment them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embryo_dist.data.augment import Draws, Uniforms, augment
from embryo_dist.data.pixels import Resident, Source, send
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.models.encoder import as_images
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.threads import read_ahead

if TYPE_CHECKING:
    from embryo_dist.data.pipeline import Transforms

READERS, WINDOW = 4, 8


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]
    """Each has a row for each of this rank's samples."""
    targets: Tensor
    """A row for each view of every rank, in rank order: all ranks know them, so they need no gathering."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(tuple(map(function, self.inputs)), function(self.targets))


@dataclass(frozen=True, eq=False)
class Loader:
    """Its inputs are uint8 pixels and their draws, or else the views that albumentations made on the host."""

    sampler: BatchSampler
    pixels: Source
    rows: Indices
    labels: Indices | None
    """[rows, targets]. Without labels, each sample is a class of its own."""
    views: int
    draw: Callable[[Uniforms], Draws]
    transforms: "Transforms | None" = None

    @property
    def transform(self) -> Callable[..., Tensor]:
        """What makes images of a batch's inputs, on the device."""
        return augment if self.transforms is None else _as_views

    def __call__(self, steps: range) -> Iterator[Batch]:
        if isinstance(self.pixels, Resident):
            batches: Iterator[Batch] = map(self._batch, steps)
        else:
            batches = read_ahead(self._batch, steps, threads=READERS, window=WINDOW)
        for batch in batches:
            yield batch.map(lambda tensor: send(tensor, self.sampler.world.device))

    def _batch(self, step: int) -> Batch:
        samples, positions = self.sampler.batch(step), self.sampler.positions
        everyone, mine = np.concatenate(positions), positions[self.sampler.world.rank]
        labels = everyone[:, None] if self.labels is None else self.labels[samples[everyone]]
        targets = torch.from_numpy(labels.repeat(self.views, 0))
        pixels = self.pixels.read(self.rows[samples[mine]])
        uniforms = self.sampler.uniforms(step, self.views)[mine]
        if self.transforms is not None:
            from embryo_dist.data.pipeline import make_views

            return Batch((torch.from_numpy(make_views(self.transforms, pixels.numpy(), uniforms)),), targets)
        draws = self.draw(uniforms.reshape(-1, uniforms.shape[2]))
        by_view = torch.tensor(draws, dtype=torch.get_default_dtype()).unflatten(0, uniforms.shape[:2])
        return Batch((pixels, by_view), targets)


def _as_views(pixels: Tensor) -> Tensor:
    return as_images(pixels.flatten(0, 1))
