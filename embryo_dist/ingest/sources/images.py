"""Files of one image."""

from collections.abc import Iterator

import numpy as np

from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.frames import Frame
from embryo_dist.ingest.sources.decoding import decode

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    yield named


def read(frame: Frame, colour: bool) -> np.ndarray:
    with open(frame.path, "rb") as file:
        return decode(file, colour)
