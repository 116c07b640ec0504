"""Measure some of an export's embryos, to choose the window that holds them.

Size is a signal, so the window follows the camera and never one embryo.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from embryo_dist.config.preprocessing import Camera, Preprocessing
from embryo_dist.ingest.crop.cropping import Cropper, Shape
from embryo_dist.ingest.crop.cutting import Cutter
from embryo_dist.ingest.crop.locate import CLOSE_UP, SURE, WIDE_FIELD
from embryo_dist.ingest.frames import Moment
from embryo_dist.ingest.sources.index import Index
from embryo_dist.ingest.sources.moments import moments
from embryo_dist.terminal import say

T = TypeVar("T")

MOST_FRAMES, MOST_TIMES, LONGEST_SIDE = 100, 8, 1280
PAPER_FRAME = (500, 500)
MARGIN = 1.15
"""A window's side over the diameter of a large embryo: room for the zona, and for one that is not round."""
OTHER_SIZE = 1.2
"""Under one camera, one cohort's embryos can be this many times as wide as another's."""
ENOUGH_EMBRYOS = 5
CLOSER_LOOKS = ((0.4, 0.22), (0.17, 0.12))
"""The locator sees nothing under a quarter of what it searches. If embryos seem smaller than the first of
a pair, it searches again for ones the size of the second."""


class Preview(NamedTuple):
    embryo: str
    hpi: float | None
    shape: Shape
    """Of the frame as it was read."""
    plane: np.ndarray


def fitted(cutter: Cutter, index: Index, embryos: Collection[str], earlier: Preprocessing | None) -> Cutter:
    """With a window that suits these embryos: a new one, or else that of an `earlier` set, to scale."""
    if not isinstance(cutter, Cropper) or cutter.wanted.crop == "none":
        return cutter
    if earlier:
        return _fit_scales(cutter, index, embryos, earlier.hpi)
    return _fit_window(cutter, index, embryos)


def _fit_window(cropper: Cropper, index: Index, embryos: Collection[str]) -> Cropper:
    """The cropper of a new set: it records the camera, and has the paper's window only if that suits."""
    wanted = cropper.wanted
    found = _measure(cropper, _previews(cropper, index, wanted, embryos))
    if not found:
        return cropper
    diameters = [diameter for _, diameter in found]
    small, usual, large = np.quantile(diameters, [0.02, 0.5, 0.98]).round(3).tolist()
    shapes = {preview.shape for preview, _ in found}
    camera = Camera(frame=min(shapes) if len(shapes) == 1 else None, small=small, usual=usual, large=large)
    holds_all = all(diameter <= wanted.window_at(preview.hpi) for preview, diameter in found)
    suits = usual >= WIDE_FIELD and (holds_all or (camera.frame == PAPER_FRAME and usual <= CLOSE_UP))
    window = wanted.window or (None if suits else math.ceil(50 * MARGIN * large) / 50)
    if window != wanted.window:
        say(f"Embryos span about {usual:.0%} of these frames, so the window is {window:.0%} of them.")
    return replace(cropper, wanted=replace(wanted, window=window, camera=camera))


def _fit_scales(
    cropper: Cropper, index: Index, embryos: Collection[str], hours: tuple[float, ...]
) -> Cropper:
    """The cropper of an earlier set, scaled for any frames that come from another camera.

    `hours` are the times at which that set's embryos were measured.
    """
    if not (camera := cropper.wanted.camera):
        return cropper
    previews = _previews(cropper, index, replace(cropper.wanted, hpi=hours), embryos)
    counts = Counter(preview.shape for preview in previews)
    apart = {shape for shape in counts if shape == camera.frame or counts[shape] >= ENOUGH_EMBRYOS}
    scales: dict[Shape | None, float] = {camera.frame: 1}
    for shape in (*sorted(apart), None):
        group = [one for one in previews if one.shape == shape or not (shape or one.shape in apart)]
        scale = _scale(camera, _measure(cropper, group), camera.frame not in (shape, None))
        scales[shape] = scale
        if scale != 1:
            which = f"The frames of {shape[1]} × {shape[0]} px" if shape else "These frames"
            say(f"{which} show embryos at another size, so their window is {scale:g} times as wide.")
    return replace(cropper, scales=scales)


def _scale(camera: Camera, found: Sequence[tuple[Preview, float]], other_shape: bool) -> float:
    """A few large embryos are not another camera: it takes two signs of one to change the window."""
    if not found:
        return 1
    usual = _usual(found)
    many = len({preview.embryo for preview, _ in found}) >= ENOUGH_EMBRYOS
    signs = other_shape + many + (not camera.small <= usual <= camera.large)
    scale = usual / camera.usual
    return round(scale, 2) if signs >= 2 and max(scale, 1 / scale) > OTHER_SIZE else 1


def _previews(
    cropper: Cropper, index: Index, wanted: Preprocessing, embryos: Collection[str]
) -> list[Preview]:
    def preview(moment: Moment) -> Preview | None:
        if (plane := cropper.plane_to_search(moment)) is None:
            return None
        shrink = min(LONGEST_SIDE / max(plane.shape), 1)
        small = cv2.resize(plane, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        return Preview(moment.embryo, moment.hpi, (plane.shape[0], plane.shape[1]), small)

    wanted = replace(wanted, hpi=tuple(_some(wanted.hpi, MOST_TIMES)))
    listed = moments(index, wanted, set(_some(sorted(embryos), 2 * MOST_FRAMES)))
    chosen = _some([moment for moment in listed if isinstance(moment, Moment)], MOST_FRAMES)
    with ThreadPoolExecutor(cropper.source.threads()) as pool:
        return list(filter(None, pool.map(preview, chosen)))


def _some(items: Sequence[T], most: int) -> list[T]:
    """Drawn at random, and the same every time."""
    return [items[at] for at in sorted(np.random.default_rng(0).permutation(len(items))[:most])]


def _measure(cropper: Cropper, previews: list[Preview]) -> list[tuple[Preview, float]]:
    """Each embryo found, with its diameter as a share of the frame's shorter side."""

    def search(usual: float | None, confidence: float = 0.5) -> list[tuple[Preview, float]]:
        with ThreadPoolExecutor(cropper.source.threads()) as pool:
            sightings = list(pool.map(lambda one: cropper.find(one.plane, usual), previews))
        pairs = zip(previews, sightings, strict=True)
        return [(one, at.diameter / min(one.plane.shape)) for one, at in pairs if at.confidence >= confidence]

    found = search(None)
    for below, guess in CLOSER_LOOKS:
        if not found or _usual(found) < below:
            closer = search(guess, SURE)  # Magnified, debris can pass for a faint embryo.
            if 2 * len(closer) > len(found) and _usual(closer) < WIDE_FIELD:
                found = closer
    return search(_usual(found)) if found and _usual(found) > CLOSE_UP else found


def _usual(found: Sequence[tuple[Preview, float]]) -> float:
    return float(np.median([diameter for _, diameter in found]))
