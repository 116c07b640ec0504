"""Shards in the channels that a model takes: colour as grey, grey as colour, or some of their planes."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.shards.reading import Pixels, Shards


@dataclass(frozen=True, eq=False)
class _Converted(Shards):
    source: Shards
    channels: tuple[int, ...]
    """Which of the source's to take, once colour has become grey."""

    def read(self, rows: NDArray[np.int64], out: Pixels | None = None) -> Pixels:
        pixels = np.empty((len(rows), *self.shape), np.uint8) if out is None else out
        for stored, converted in zip(self.source.read(rows), pixels, strict=True):
            colour = self.source.manifest.preprocessing.colour
            grey = cv2.cvtColor(stored, cv2.COLOR_RGB2GRAY)[..., None] if colour else stored
            converted[:] = grey[..., self.channels]
        return pixels


def converted(shards: Shards, wanted: Preprocessing) -> Shards:
    """The shards as `predict` would read their frames. They stay as they are if no conversion can serve."""
    stored = shards.manifest.preprocessing
    if (stored.colour, stored.channels) == (wanted.colour, wanted.channels):
        return shards
    held, planes = stored.planes or (0.0,), wanted.planes or (0.0,) * wanted.channels
    if len(held) == len(set(planes)) == 1:
        planes = held * wanted.channels
    if not set(planes) <= set(held) or (not wanted.colour and len(set(planes)) < wanted.channels):
        return shards
    form = replace(stored, colour=wanted.colour, channels=wanted.channels, planes=wanted.planes)
    manifest = replace(shards.manifest, preprocessing=form)
    channels = tuple(map(held.index, planes))
    return _Converted(shards.location, manifest, shards.fingerprint, shards.samples, shards, channels)
