"""Cut large images and whole slides into tiles of tissue, and label them from masks."""

import functools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from embryo_dist.config.preprocessing import Preprocessing, Tiling
from embryo_dist.config.schema import nearest
from embryo_dist.config.shards import BuildConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest.crop.cropping import resize
from embryo_dist.ingest.frames import Moment, Rejection, Sample, Unreadable
from embryo_dist.ingest.labels.sheets import heading
from embryo_dist.ingest.sources.listing import unreadable
from embryo_dist.ingest.sources.slides import Picture, Pyramid, open_slide

SURVEY_SIDE = 32
"""Tissue is measured with a tile this many pixels wide."""
SURVEY_BLOCK = 1024
"""The side of the most that is read at once for it, unless one tile is larger."""
SLIDES_OPEN = 4


@dataclass(frozen=True)
class Mask:
    path: Path
    classes: dict[str, tuple[int, ...]]
    """Mildest first."""
    share: float

    def label(self, values: np.ndarray) -> str:
        counts = {name: int(np.isin(values, marks).sum()) for name, marks in self.classes.items()}
        worst = next((name for name in reversed(counts) if counts[name]), "")
        return worst if worst and counts[worst] >= self.share * sum(counts.values()) else ""


def find_masks(config: BuildConfig, metadata: pd.DataFrame) -> dict[str, Mask]:
    """The mask of each slide that has one."""
    if not config.masks:
        return {}
    by = heading(config.mask_by or "")
    if by and by not in metadata:
        raise UserError(f"--mask-by names no label column: {nearest(by, metadata.columns)}")
    folder = config.images if config.images.is_dir() else config.images.parent
    paths = {
        slide: folder / config.masks.replace("{embryo}", slide).replace("{slide}", slide)
        for slide in metadata.index
    }
    masks = {}
    for slide in filter(lambda slide: paths[slide].is_file(), paths):
        kind, classes = metadata.at[slide, by] if by else "", {}
        for name, marks in config.mask_classes.items():
            if isinstance(marks, dict):
                if not by:
                    raise UserError("mask_classes differ by provider: name their column with --mask-by.")
                marks = {key.lower(): values for key, values in marks.items()}.get(kind, ())
            classes[name.lower()] = marks
        masks[slide] = Mask(paths[slide], classes, config.mask_share)
    if not masks:
        raise UserError(f"No slide has a mask, such as {next(iter(paths.values()))}: check --masks.")
    return masks


@dataclass
class Tiler:
    wanted: Preprocessing
    tiling: Tiling
    masks: Mapping[str, Mask]

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._opened = functools.lru_cache(SLIDES_OPEN)(open_slide)

    def _open(self, path: str, mask: bool = False) -> Picture | Pyramid:
        with self._lock:  # So that an image is decoded once, not by each thread.
            return self._opened(path, self.wanted.bit_depth, mask=mask)

    def parts(self, whole: Moment) -> Iterator[Moment | Rejection]:
        """The tiles of a grid from the top left that hold enough tissue, row by row."""
        path, side = whole.frames[0].path, self.tiling.side
        try:
            shares = tissue_shares(self._open(path), side)
        except (Unreadable, OSError) as error:
            yield unreadable(whole.embryo, whole.hpi, path, error)
            return
        places = np.argwhere(shares >= self.tiling.min_tissue)
        if not len(places):
            reason = "no tile with enough tissue" if shares.size else "smaller than a tile"
            yield Rejection(whole.embryo, whole.hpi, reason, "see --min-tissue and --tile")
        count = min(len(places), self.tiling.max_tiles or len(places))
        for row, column in places[np.linspace(0, len(places) - 1, count).round().astype(int)]:
            yield replace(whole, corner=(int(column) * side, int(row) * side))

    def __call__(self, tile: Moment) -> tuple[Sample, np.ndarray] | Rejection:
        """The sample, and the tile as it was read."""
        assert tile.corner
        (x, y), side, size = tile.corner, self.tiling.side, self.wanted.size
        path, own, label = tile.frames[0].path, tile.frames[0].label, ""
        try:
            slide = self._open(path)
            pixels = slide.region(x, y, side, size)
            if mask := self.masks.get(tile.embryo):
                marks = self._open(path := str(mask.path), mask=True)
                if marks.size != slide.size:
                    raise UserError(
                        f"{mask.path} is not the size of its slide: export it at full resolution."
                    )
                # At full resolution: coarser levels may blend class numbers.
                label = mask.label(marks.region(x, y, side, side)[..., 0])
        except (Unreadable, OSError) as error:
            return unreadable(tile.embryo, tile.hpi, path, error)
        name, centre = f"{tile.embryo}_{x}_{y}", (x + side / 2, y + side / 2)
        stored = resize(pixels, size)
        return Sample(name, tile.hpi, stored, *centre, slide=tile.embryo, mask=label, frame_label=own), pixels


def tissue_shares(slide: Picture | Pyramid, side: int) -> np.ndarray:
    """The share of each tile that is tissue, [rows, columns]. Part tiles at the edges are left off."""
    shares = np.zeros((slide.size[1] // side, slide.size[0] // side), np.float32)
    coarsest = len(slide.region(0, 0, side, SURVEY_SIDE))
    step = max(1, SURVEY_BLOCK // coarsest) if isinstance(slide, Pyramid) else 1
    for row in range(0, shares.shape[0], step):
        for column in range(0, shares.shape[1], step):
            block = resize(
                slide.region(column * side, row * side, step * side, step * SURVEY_SIDE), step * SURVEY_SIDE
            )
            found = _is_tissue(block).reshape(step, SURVEY_SIDE, step, SURVEY_SIDE).mean((1, 3))
            within = shares[row : row + step, column : column + step]
            within[:] = found[: within.shape[0], : within.shape[1]]
    return shares


def _is_tissue(pixels: np.ndarray) -> np.ndarray:
    """Stained, or darker than glass; not the black of an unscanned margin."""
    _, saturation, value = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV))
    return ((saturation > 18) | (value < 180)) & (value > 25)
