"""From a moment's frames to a sample's pixels."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.files import file_sha256
from embryo_dist.ingest.crop.locate import Finder, Sighting, locate
from embryo_dist.ingest.frames import Moment, Rejection, Sample, Unreadable
from embryo_dist.ingest.labels.sheets import BLANKS, EMBRYO, read_sheet
from embryo_dist.ingest.sources import videos
from embryo_dist.ingest.sources.decoding import filled_bits, to_8_bits
from embryo_dist.ingest.sources.listing import read_frame, unreadable
from embryo_dist.runs import Run
from embryo_dist.shards.identifiers import match, nearest_ids
from embryo_dist.terminal import say

EMPTY_WELL, TWO_EMBRYOS = "empty well", "two embryos"
SMALLEST_FRAME = 32
NEAREST_EDGE = 10
"""A centre of fewer pixels is a share of the frame, or 1,260 misread."""
CAPTION_HEIGHT, CAPTION_WIDTH = 0.08, 0.28
"""The share of a frame, in each bottom corner, where incubators write the well and the time."""

Shape = tuple[int, int]
Centres = dict[tuple[str, float | None], tuple[float, float]]
"""By embryo and time; the time None stands for all."""


@dataclass(frozen=True)
class Cropper:
    source: SourceOptions
    wanted: Preprocessing
    find: Finder
    centres: Centres
    scales: dict[Shape | None, float] = field(default_factory=dict)
    """By which to multiply the window, for frames of each shape; None stands for all others."""
    depths: set[int] = field(default_factory=set)
    """The bit depths that 16-bit stacks have been taken to have."""

    def parts(self, moment: Moment) -> list[Moment]:
        return [moment]

    def __call__(self, moment: Moment) -> tuple[Sample, np.ndarray] | Rejection:
        """The sample, and the central plane of the frame that it was cut from."""
        embryo, hpi, size, read = moment.embryo, moment.hpi, self.wanted.size, {}
        middle = moment.frames[len(moment.frames) // 2]
        for frame in dict.fromkeys((*moment.frames, moment.guide or middle)):
            try:
                read[frame] = read_frame(frame, self.wanted.colour)
            except (Unreadable, OSError) as error:
                return unreadable(embryo, hpi, frame.path, error)
        if len({plane.shape for plane in read.values()}) > 1:
            return Rejection(embryo, hpi, "focal planes of different sizes")
        stack = [read[frame] for frame in moment.frames]
        planes = to_8_bits(stack, self.wanted.bit_depth)
        height, width = planes[0].shape[:2]
        central = planes[len(planes) // 2]

        def sample(pixels: np.ndarray, x: float, y: float, **more: Any) -> tuple[Sample, np.ndarray]:
            made = Sample(embryo, hpi, pixels, x, y, frame_hpi=middle.hpi, frame_label=middle.label, **more)
            return made, central

        if self.wanted.crop == "detect" or middle.path.lower().endswith(videos.SUFFIXES):
            planes = [_without_captions(plane) for plane in planes]
        if self.wanted.crop == "none":
            self._check_depth(stack)
            return sample(_resized(planes, size), width / 2, height / 2)
        if min(height, width) < SMALLEST_FRAME:
            return Rejection(
                embryo, hpi, "too small to find an embryo in", "use --crop none for ready-made crops"
            )
        guide = planes[len(planes) // 2]
        if moment.guide:
            guide = _without_captions(*to_8_bits([read[moment.guide]], self.wanted.bit_depth))
        camera = self.wanted.camera
        scale = self.scales.get((height, width), self.scales.get(None, 1))
        found = self._locate(moment, guide, scale * camera.usual if camera else None)
        if not (found.present or self.source.keep_empty):
            fix = "if it is not, give its centre with --centres"
            return Rejection(embryo, hpi, EMPTY_WELL, fix, _resized(planes, size))
        if not found.alone:
            fix = "give the centre of the right one with --centres"
            return Rejection(embryo, hpi, TWO_EMBRYOS, fix, _resized(planes, size))
        self._check_depth(stack)
        side = round(scale * self.wanted.window_at(hpi) * min(height, width))
        pixels = _resized([_window(plane, found, side) for plane in planes], size)
        x, y, confidence = round(found.x, 1), round(found.y, 1), round(found.confidence, 3)
        return sample(pixels, x, y, confidence=confidence, clipped=found.diameter > side)

    def plane_to_search(self, moment: Moment) -> np.ndarray | None:
        """The plane in which the embryo would be sought, or None if it would not be."""
        if self._given_centre(moment):
            return None
        try:
            plane = read_frame(moment.guide or moment.frames[len(moment.frames) // 2], colour=False)
        except (Unreadable, OSError):
            return None
        if min(plane.shape) < SMALLEST_FRAME:
            return None
        return _without_captions(*to_8_bits([plane], self.wanted.bit_depth))

    def _check_depth(self, stack: list[np.ndarray]) -> None:
        """Dim frames from one camera would otherwise be stored 16 times brighter than the rest."""
        if not self.wanted.bit_depth and (depth := filled_bits(stack)):
            self.depths.add(depth)
            if len(depths := sorted(self.depths)) > 1:
                raise UserError(
                    f"Some 16-bit files fill {depths[0]} bits and others {depths[-1]}, so they would be "
                    "scaled differently: give the camera's --bit-depth."
                )

    def _given_centre(self, moment: Moment) -> tuple[float, float] | None:
        return self.centres.get((moment.embryo, moment.hpi)) or self.centres.get((moment.embryo, None))

    def _locate(self, moment: Moment, plane: np.ndarray, usual: float | None) -> Sighting:
        if not (given := self._given_centre(moment)):
            return self.find(plane, usual)
        x, y = given
        if x > plane.shape[1] or y > plane.shape[0]:
            raise UserError(
                f"--centres puts {moment.embryo} outside its frame: give x and y in frame pixels."
            )
        return Sighting(x, y, diameter=0, confidence=1, present=True)


def make_cropper(source: SourceOptions, wanted: Preprocessing, embryos: Collection[str]) -> Cropper:
    if detector_hash(source.detector) != wanted.detector:
        if wanted.detector is None:
            raise UserError("The earlier samples were cropped by the built-in locator: leave out --detector.")
        raise UserError(
            f"The earlier samples were cropped by a trained detector (SHA-256 {wanted.detector[:12]}): "
            "give that one with --detector."
        )
    find: Finder = locate
    if source.detector:
        from embryo_dist.detector.finder import load_detector

        find = load_detector(source.detector)
    centres = _read_centres(source.centres, embryos, wanted.hpi) if source.centres else {}
    return Cropper(source, wanted, find, centres)


def detector_hash(detector: Path | None) -> str | None:
    if detector is None:
        return None
    path = Run(detector).model_file if detector.is_dir() else detector
    if not path.is_file():
        raise UserError(
            f"There is no detector at {detector}: name the --out of a finished `shards detector`."
        )
    return file_sha256(path)


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    shrinks = min(pixels.shape[:2]) >= size
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _resized(planes: list[np.ndarray], size: int) -> np.ndarray:
    return np.dstack([resize(plane, size) for plane in planes])


def _without_captions(plane: np.ndarray) -> np.ndarray:
    """Draw the row above the bottom corners down over them. They lie outside the well."""
    top, wide = int(len(plane) * (1 - CAPTION_HEIGHT)), int(plane.shape[1] * CAPTION_WIDTH) + 1
    plane = plane.copy()
    for corner in (slice(wide), slice(-wide, None)):
        plane[top:, corner] = plane[top - 1, corner]
    return plane


def _window(plane: np.ndarray, centre: Sighting, side: int) -> np.ndarray:
    """The embryo stays in the middle: past the frame's edge, the edge is repeated."""
    middle = [round(at - side / 2) + (side - 1) / 2 for at in (centre.x, centre.y)]  # On whole pixels.
    return cv2.getRectSubPix(plane, (side, side), middle)


def _read_centres(path: Path, embryos: Collection[str], hours: tuple[float, ...]) -> Centres:
    sheet = read_sheet(path, {"embryo": EMBRYO, "x": ["x"], "y": ["y"], "hpi": ["hpi"]}, ["embryo"])
    if not {"x", "y"} <= set(sheet.columns):
        raise UserError(f"{path} needs the columns `embryo`, `x` and `y`, in frame pixels.")
    rows = list(sheet.rows)
    meant = match((row["embryo"] for _, row in rows), embryos)
    centres: Centres = {}
    for line, row in rows:
        if not (name := row["embryo"]):
            raise UserError(f"Row {line} of {path} names no embryo: fill it in, or delete the row.")
        if name not in meant:
            near = nearest_ids([name], embryos)[name]
            raise UserError(f"Row {line} of {path} names {name!r}, which has no images: did you mean {near}?")
        hpi = None if not hours or row.get("hpi", "").lower() in BLANKS else sheet.number(line, row, "hpi")
        centre = sheet.number(line, row, "x"), sheet.number(line, row, "y")
        if min(centre) < NEAREST_EDGE:
            raise UserError(
                f"Row {line} of {path} puts {name} outside its frame or at the edge: "
                "give x and y in frame pixels, with no mark between thousands."
            )
        if centres.setdefault((meant[name], hpi), centre) != centre:
            raise UserError(f"Row {line} of {path} gives {name} a second centre: delete one, or add `hpi`.")
    if unused := sum(hpi is not None and hpi not in hours for _, hpi in centres):
        say(f"{unused} rows of {path.name} are for times that are not being read.")
    return centres
