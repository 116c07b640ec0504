"""TIFFs, whose pages are planes or moments: as the file's own axes say, or else as the options do."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tifffile

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.sources.decoding import check_size, decode, recolour

SUFFIXES = (".tif", ".tiff")
MOST_PLANES = 21
_UNNAMED = set("IQ")
"""tifffile's letters for axes that a file does not name."""

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It logs what becomes a rejection.


@contextmanager
def _opened(path: str) -> Iterator[tifffile.TiffFile]:
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    except (ValueError, IndexError, KeyError, RuntimeError, struct.error) as error:
        raise Unreadable(f"it is not a whole TIFF ({error})") from None


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    with _opened(named.path) as tiff:
        pages, axes = _layout(tiff)
        # ImageJ calls the pages of any plain stack slices, and some writers call them channels.
        by_default = tiff.is_imagej and len(axes) == 1 and ("Z" in axes or bool(source.page_planes))
    if pages.size == 1:
        yield named._replace(part=pages.item())
    elif by_default or (set(axes) <= _UNNAMED and (len(axes) == 1 or source.page_planes)):
        yield from _by_options(named, pages.ravel().tolist(), source)
    else:
        yield from _by_axes(named, pages, axes, source)


def _layout(tiff: tifffile.TiffFile) -> tuple[np.ndarray, str]:
    """The numbers of the pages, -1 for one that is not in this file, and the letter of each axis."""
    if not (tiff.pages.is_multipage or tiff.is_imagej):  # Its header may describe a thousand other files.
        return np.array(0), ""
    if tiff.is_imagej and tiff.series[0].kind == "generic":  # tifffile has had to give up the axes.
        raise Unreadable("it holds fewer images than its header says")
    size, path = tiff.pages.first.shape, tiff.filehandle.path
    full_size = [series for series in tiff.series if series.keyframe.shape == size]  # Others are previews.
    series = full_size[0]
    outer = {at: axis for at, axis in enumerate(series.axes) if axis not in "YXS" and series.shape[at] > 1}
    axes, shape = "".join(outer.values()), [series.shape[at] for at in outer]
    if len(full_size) > 1 and (tiff.is_ome or set(axes) - _UNNAMED):
        raise UserError(f"{path} holds {len(full_size)} series of images: export a file for each embryo.")
    if len(full_size) > 1 or (len(axes) < 2 and set(axes) <= _UNNAMED and not series.is_truncated):
        return np.flatnonzero([page.shape == size for page in tiff.pages]), "I"
    if series.is_truncated:
        return np.arange(np.prod(shape)).reshape(shape), axes
    numbers = [page.index if page is not None and page.parent is tiff else -1 for page in series]
    return np.reshape(numbers, shape), axes


def _by_axes(named: Frame, pages: np.ndarray, axes: str, source: SourceOptions) -> Iterator[Frame]:
    lengths = dict(zip(axes, pages.shape, strict=True))
    if set(axes) - set("TZC"):
        raise UserError(
            f"{named.path} has the axes {axes}, and only time, plane and channel (T, Z, C) are read: "
            "export it with those, or give --page-planes if its axes have no names."
        )
    channels, depth = lengths.get("C", 1), lengths.get("Z", 1)
    if channels > 1 and not (source.channel and source.channel <= channels):
        raise UserError(f"{named.path} has {channels} channels: choose one with --channel, from 1.")
    if source.page_planes and len(source.page_planes) != depth:
        raise UserError(f"{named.path} says that it has {depth} focal planes: correct --page-planes.")
    planes = source.page_planes or (_about_the_middle(depth) if depth > 1 else [named.focal])
    for place, page in np.ndenumerate(pages):
        at = dict(zip(axes, place, strict=True))
        if page >= 0 and ("C" not in at or at["C"] + 1 == source.channel):
            run = at["T"] + 1 if "T" in at and named.run is None and named.hpi is None else named.run
            yield named._replace(part=int(page), focal=planes[at.get("Z", 0)], run=run)


def _by_options(named: Frame, pages: list[int], source: SourceOptions) -> Iterator[Frame]:
    in_time = bool(source.interval or source.times) and named.run is None and named.hpi is None
    if not (source.page_planes or in_time) and len(pages) > MOST_PLANES:
        raise UserError(
            f"{named.path} has {len(pages)} pages: give their times with --start and --interval, "
            "or their planes with --page-planes."
        )
    planes = source.page_planes or ([named.focal] if in_time else _about_the_middle(len(pages)))
    for place, page in enumerate(pages):
        moment, plane = divmod(place, len(planes))
        yield named._replace(part=page, focal=planes[plane], run=moment + 1 if in_time else named.run)


def _about_the_middle(count: int) -> list[int]:
    return [plane - count // 2 for plane in range(count)]


def read(frame: Frame, colour: bool) -> np.ndarray:
    if frame.part:
        with _opened(frame.path) as tiff:
            first = tiff.pages.first
            if not tiff.pages.is_multipage:  # Past 4 GB, ImageJ writes one header and then bare pixels.
                check_size(first.imagelength, first.imagewidth)
                stack = tifffile.memmap(frame.path, mode="r").reshape(-1, *first.shape)
                return recolour(np.array(stack[frame.part]), colour)
    with open(frame.path, "rb") as file:
        return decode(file, colour, frame.part)
