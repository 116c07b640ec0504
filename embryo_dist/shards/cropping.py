"""From a moment's frames to a sample's pixels."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.shards.frames import Moment, Rejection, Sample, Unreadable
from embryo_dist.shards.identifiers import match, nearest_ids
from embryo_dist.shards.locate import Location, locate
from embryo_dist.shards.sheets import BLANKS, EMBRYO, read_sheet
from embryo_dist.shards.sources import videos
from embryo_dist.shards.sources.decoding import to_8_bits
from embryo_dist.shards.sources.listing import read_frame, unreadable
from embryo_dist.terminal import say

EMPTY_WELL = "empty well"
SMALLEST_FRAME = 32
CAPTION_HEIGHT, CAPTION_WIDTH = 0.08, 0.28
"""The share of a frame, in each bottom corner, where incubators write the well and the time."""

Centres = dict[tuple[str, float | None], tuple[float, float]]
"""By embryo and time; the time None stands for all."""


@dataclass(frozen=True)
class Cropper:
    source: SourceOptions
    wanted: Preprocessing
    find: Callable[[np.ndarray], Location]
    centres: Centres

    def __call__(self, moment: Moment) -> Sample | Rejection:
        embryo, hpi, planes = moment.embryo, moment.hpi, []
        for frame in moment.frames:
            try:
                planes.append(read_frame(frame, self.wanted.colour))
            except (Unreadable, OSError) as error:
                return unreadable(embryo, hpi, frame.path, error)
        if len({plane.shape for plane in planes}) > 1:
            return Rejection(embryo, hpi, "focal planes of different sizes")
        planes = to_8_bits(planes, self.wanted.bit_depth)
        middle = len(planes) // 2
        height, width = planes[0].shape[:2]
        digest, frame_hpi = digest_of(planes[middle]), moment.frames[middle].hpi
        if self.wanted.crop == "detect" or moment.frames[0].path.lower().endswith(videos.SUFFIXES):
            planes = [_without_captions(plane) for plane in planes]
        if self.wanted.crop == "none":
            pixels = np.dstack([resize(plane, self.wanted.size) for plane in planes])
            return Sample(embryo, hpi, pixels, width / 2, height / 2, digest, frame_hpi)
        if min(height, width) < SMALLEST_FRAME:
            return Rejection(
                embryo, hpi, "too small to find an embryo in", "use --crop none for ready-made crops"
            )
        found = self._locate(moment, planes[middle])
        if not (found.present or self.source.keep_empty):
            well = np.dstack([resize(plane, self.wanted.size) for plane in planes])  # For the contact sheet.
            return Rejection(embryo, hpi, EMPTY_WELL, "if it is not, give its centre with --centres", well)
        side = round(self.wanted.window_at(hpi) * min(height, width))
        pixels = np.dstack([resize(_window(plane, found, side), self.wanted.size) for plane in planes])
        x, y, confidence = (
            round(float(found.x), 1),
            round(float(found.y), 1),
            round(float(found.confidence), 3),
        )
        return Sample(embryo, hpi, pixels, x, y, digest, frame_hpi, confidence, bool(found.diameter > side))

    def _locate(self, moment: Moment, plane: np.ndarray) -> Location:
        given = self.centres.get((moment.embryo, moment.hpi)) or self.centres.get((moment.embryo, None))
        if not given:
            return self.find(plane)
        x, y = given
        if not (0 <= x <= plane.shape[1] and 0 <= y <= plane.shape[0]):
            raise UserError(
                f"--centres puts {moment.embryo} outside its frame: give x and y in frame pixels."
            )
        return Location(x, y, diameter=0, confidence=1, present=True)


def cropper(source: SourceOptions, wanted: Preprocessing, embryos: Collection[str]) -> Cropper:
    if detector_hash(source.detector) != wanted.detector:
        if wanted.detector is None:
            raise UserError("The earlier samples were cropped by the built-in locator: leave out --detector.")
        raise UserError(
            f"The earlier samples were cropped by a trained detector (SHA-256 {wanted.detector[:12]}): "
            "give that one with --detector."
        )
    find: Callable[[np.ndarray], Location] = locate
    if source.detector:
        from embryo_dist.shards.detector import load_detector

        find = load_detector(source.detector)
    centres = _read_centres(source.centres, embryos, wanted.hpi) if source.centres else {}
    return Cropper(source, wanted, find, centres)


def detector_hash(detector: Path | None) -> str | None:
    if detector is None:
        return None
    with (detector / "model.safetensors" if detector.is_dir() else detector).open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()


def digest_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16]


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    shrinks = min(pixels.shape[:2]) >= size
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _without_captions(plane: np.ndarray) -> np.ndarray:
    """Draw the row above the bottom corners down over them. They lie outside the well."""
    top, wide = int(len(plane) * (1 - CAPTION_HEIGHT)), int(plane.shape[1] * CAPTION_WIDTH) + 1
    plane = plane.copy()
    for corner in (slice(wide), slice(-wide, None)):
        plane[top:, corner] = plane[top - 1, corner]
    return plane


def _window(plane: np.ndarray, centre: Location, side: int) -> np.ndarray:
    """The embryo stays in the middle: past the frame's edge, the edge is repeated."""
    rows, columns = (round(at - side / 2) + np.arange(side) for at in (centre.y, centre.x))
    return plane.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def _read_centres(path: Path, embryos: Collection[str], hours: tuple[float, ...]) -> Centres:
    sheet = read_sheet(path, {"embryo": EMBRYO, "x": ["x"], "y": ["y"], "hpi": ["hpi"]}, ["embryo"])
    if not {"x", "y"} <= set(sheet.columns):
        raise UserError(f"{path} needs the columns `embryo`, `x` and `y`, in frame pixels.")
    rows = list(sheet.rows)
    meant = match((row["embryo"] for _, row in rows), embryos)
    centres: Centres = {}
    for line, row in rows:
        if (name := row["embryo"]) not in meant:
            near = nearest_ids([name], embryos)[name]
            raise UserError(f"Row {line} of {path} names {name!r}, which has no images: did you mean {near}?")
        hpi = None if not hours or row.get("hpi", "").lower() in BLANKS else sheet.number(line, row, "hpi")
        centre = sheet.number(line, row, "x"), sheet.number(line, row, "y")
        if centres.setdefault((meant[name], hpi), centre) != centre:
            raise UserError(f"Row {line} of {path} gives {name} a second centre: delete one, or add `hpi`.")
    if unused := sum(hpi is not None and hpi not in hours for _, hpi in centres):
        say(f"{unused} rows of {path.name} are for times that are not being read.")
    return centres
