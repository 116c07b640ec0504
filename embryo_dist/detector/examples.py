"""What the detector learns from: frames with a user's boxes, or with the locator's confident answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embryo_dist.config.detector import DetectorConfig
from embryo_dist.config.shards import SourceOptions
from embryo_dist.detector.finder import thumbnail
from embryo_dist.errors import UserError
from embryo_dist.ingest.crop.locate import locate
from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.labels.sheets import BLANKS, Sheet, read_sheet
from embryo_dist.ingest.sources.decoding import decode, to_8_bits
from embryo_dist.ingest.sources.index import scan
from embryo_dist.ingest.sources.listing import read_frame
from embryo_dist.terminal import say, track

MOST_FRAMES = 3200
"""How many the locator is asked about: an epoch's worth."""
SURE = 0.7
"""The locator's answer is taken from this confidence, that there is an embryo or that there is none."""

Box = tuple[float, float, float]
"""x, y and diameter."""

_HEADINGS = {
    "image": ("image", "file", "file name", "path", "frame"),
    "embryo": ("embryo", "embryo id"),
    "x": ("x",),
    "y": ("y",),
    "diameter": ("diameter",),
    "left": ("left", "x min", "x1"),
    "top": ("top", "y min", "y1"),
    "right": ("right", "x max", "x2"),
    "bottom": ("bottom", "y max", "y2"),
}
_CIRCLE, _CORNERS = ("x", "y", "diameter"), ("left", "top", "right", "bottom")


@dataclass(frozen=True, eq=False)
class Example:
    embryo: str
    pixels: np.ndarray
    """The frame's thumbnail."""
    box: Box | None
    """In sides of the thumbnail. None for an empty well."""


def find_examples(config: DetectorConfig) -> list[Example]:
    examples = list(_marked(config, config.boxes) if config.boxes else _located(config))
    if not any(example.box for example in examples):
        if config.boxes:
            raise UserError(f"{config.boxes} has no row with a box: mark some embryos.")
        raise UserError(f"The locator is sure of no embryo in {config.images}: mark some, and give --boxes.")
    return examples


def _example(embryo: str, frame: np.ndarray, box: Box | None) -> Example:
    side = max(frame.shape)
    return Example(embryo, thumbnail(frame), box and (box[0] / side, box[1] / side, box[2] / side))


def _located(config: DetectorConfig) -> Iterator[Example]:
    frames, unsure, unreadable = _spread_frames(config), 0, 0
    for frame in track(frames, "locating", len(frames)):
        try:
            pixels = to_8_bits([read_frame(frame, colour=False)], config.bit_depth)[0]
        except (Unreadable, OSError):
            unreadable += 1
            continue
        found = locate(pixels)
        if max(found.confidence, 1 - found.confidence) < SURE:
            unsure += 1
        else:
            yield _example(
                frame.embryo, pixels, (found.x, found.y, found.diameter) if found.present else None
            )
    if unsure or unreadable:
        say(f"left out: {unsure} frames that the locator is unsure of, {unreadable} unreadable")


def _spread_frames(config: DetectorConfig) -> list[Frame]:
    """Frames from each embryo's three most central planes, evenly over embryos and times."""

    def spread(frames: list[Frame], most: int) -> list[Frame]:
        return [
            frames[at] for at in np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)
        ]

    chosen = []
    with scan(SourceOptions(images=config.images, pattern=config.pattern), tiled=False) as index:
        each = max(MOST_FRAMES // len(index.embryos()), 1)
        for frames in map(index.frames, index.names()):
            central = sorted({frame.focal for frame in frames}, key=abs)[:3]
            timed = sorted(frames, key=lambda frame: (frame.hpi or 0, frame.run or 0))
            chosen += spread([frame for frame in timed if frame.focal in central], each)
    return spread(chosen, MOST_FRAMES)


def _marked(config: DetectorConfig, table: Path) -> Iterator[Example]:
    sheet = read_sheet(table, _HEADINGS, ["image"])
    columns = next((names for names in (_CIRCLE, _CORNERS) if set(names) <= set(sheet.columns)), None)
    if not columns:
        raise UserError(f"{table} needs the columns {', '.join(_CIRCLE)}, or else {', '.join(_CORNERS)}.")
    rows = list(sheet.rows)
    for line, row in track(rows, "reading", len(rows)):
        box, path = _box(sheet, line, row, columns), config.images / row["image"].replace("\\", "/")
        try:
            with path.open("rb") as file:
                frame = to_8_bits([decode(file, colour=False)], config.bit_depth)[0]
        except (Unreadable, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(
                f"Row {line} of {table} names {path} ({cause}): fix the row or --images."
            ) from None
        height, width = frame.shape
        if box and not (0 <= box[0] <= width and 0 <= box[1] <= height and 4 < box[2] <= max(width, height)):
            raise UserError(
                f"Row {line} of {table} has a box that does not fit its {width} × {height} frame: "
                "give it in the frame's pixels."
            )
        yield _example(row.get("embryo") or row["image"], frame, box)


def _box(sheet: Sheet, line: int, row: dict[str, str], columns: tuple[str, ...]) -> Box | None:
    if all(row[name].lower() in BLANKS for name in columns):
        return None
    numbers = [sheet.number(line, row, name) for name in columns]
    if columns == _CIRCLE:
        x, y, diameter = numbers
        return x, y, diameter
    left, top, right, bottom = numbers
    return (left + right) / 2, (top + bottom) / 2, (right - left + bottom - top) / 2
