"""Whole slides and other large images, read a region at a time."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.sources.decoding import TooLarge, check_size, decode, opened, to_8_bits

SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".bif", ".svslide")
MAX_SLIDE_PIXELS = 10**11
_CACHE_BYTES = 8 * 2**20


def frames(named: Frame, source: SourceOptions) -> NoReturn:
    raise UserError(f"{named.path} is a whole slide: cut it into tiles, as with --tile 256.")


@dataclass(frozen=True, eq=False)
class Picture:
    """An ordinary image, held whole."""

    pixels: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def region(self, x: int, y: int, side: int, least: int) -> np.ndarray:
        return self.pixels[y : y + side, x : x + side]


@dataclass(frozen=True, eq=False)
class Pyramid:
    slide: Any
    outside: str
    """The colour of what was not scanned."""

    @property
    def size(self) -> tuple[int, int]:
        return self.slide.dimensions

    def region(self, x: int, y: int, side: int, least: int) -> np.ndarray:
        """A square as RGB, from the coarsest level at which it is still about `least` pixels wide."""
        from openslide import OpenSlideError

        try:
            level = self.slide.get_best_level_for_downsample(1.01 * side / least)
            pixels = max(1, round(side / self.slide.level_downsamples[level]))
            read = self.slide.read_region((x, y), level, (pixels, pixels))
        except OpenSlideError as error:
            raise Unreadable(str(error)) from None
        backed = Image.new("RGB", read.size, self.outside)
        backed.paste(read, mask=read)
        return np.asarray(backed)


def open_slide(path: str, bit_depth: int | None, *, mask: bool = False) -> Picture | Pyramid:
    """A slide, or with `mask` an image whose first channel holds class numbers."""
    pyramidal = path.lower().endswith((*SUFFIXES, ".tif", ".tiff"))
    if pyramidal and (openslide := _openslide()) and openslide.OpenSlide.detect_format(path):
        try:
            slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise Unreadable(str(error)) from None
        if slide.dimensions[0] * slide.dimensions[1] > MAX_SLIDE_PIXELS:
            raise Unreadable(f"it is over the limit of {MAX_SLIDE_PIXELS // 10**9} gigapixels")
        slide.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
        return Pyramid(slide, "black" if mask else "white")
    try:
        if mask:
            with opened(path) as image:  # Not through RGB: a palette's indices are the classes.
                check_size(image.height, image.width)
                return Picture(np.atleast_3d(np.asarray(image)))
        with open(path, "rb") as file:
            return Picture(to_8_bits([decode(file, colour=True)], bit_depth)[0])
    except Unreadable as error:
        is_slide = path.lower().endswith(SUFFIXES) or (pyramidal and isinstance(error, TooLarge))
        if is_slide and not _openslide():
            raise UserError("Whole slides need OpenSlide: install the `slides` extra.") from None
        raise


@functools.cache
def _openslide() -> Any:
    try:
        import openslide
    except ImportError:
        return None
    return openslide
