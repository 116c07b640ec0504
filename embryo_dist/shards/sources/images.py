"""Image files, and TIFFs whose pages are planes or moments."""

from collections.abc import Iterator

import numpy as np
from PIL import ImageSequence

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.shards.frames import Frame
from embryo_dist.shards.sources.decoding import decode, opened

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
MOST_PLANES = 21


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    pages = _pages(named.path) if named.path.lower().endswith((".tif", ".tiff")) else [0]
    if len(pages) == 1:
        yield named
        return
    in_time = bool(source.interval or source.times) and named.run is None and named.hpi is None
    if not (source.page_planes or in_time) and len(pages) > MOST_PLANES:
        raise UserError(
            f"{named.path} has {len(pages)} pages: give their times with --start and --interval, "
            "or their planes with --page-planes."
        )
    about_the_middle = [page - len(pages) // 2 for page in range(len(pages))]
    planes = source.page_planes or ([named.focal] if in_time else about_the_middle)
    for place, page in enumerate(pages):
        moment, plane = divmod(place, len(planes))
        yield named._replace(part=page, focal=planes[plane], run=moment + 1 if in_time else named.run)


def _pages(path: str) -> list[int]:
    """The pages as large as the first: the others are previews."""
    with opened(path) as image:
        size = image.size
        return [number for number, page in enumerate(ImageSequence.Iterator(image)) if page.size == size]


def read(frame: Frame, colour: bool) -> np.ndarray:
    with open(frame.path, "rb") as file:
        return decode(file, colour, frame.part)
