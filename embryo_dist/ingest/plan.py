"""What a build will do, settled and checked before a frame is decoded."""

from dataclasses import dataclass, replace

import pandas as pd

from embryo_dist.config.preprocessing import TOLERANCE, Preprocessing, Tiling
from embryo_dist.config.schema import flag
from embryo_dist.config.shards import BuildConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest.crop.cropping import detector_hash
from embryo_dist.ingest.frames import Rejection, Unreadable
from embryo_dist.ingest.holdout import held_out
from embryo_dist.ingest.labels.metadata import make_metadata
from embryo_dist.ingest.sources.index import Index
from embryo_dist.ingest.sources.listing import read_frame
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.splitting import check_given, link_patients

PAPER_HPI = (90.0, 115.0)
PAPER_SIZE = 224


@dataclass(frozen=True, eq=False)
class BuildPlan:
    config: BuildConfig
    wanted: Preprocessing
    metadata: pd.DataFrame
    """A row for each embryo: its patient, cycle, given split and labels."""
    unmatched: list[Rejection]
    old: Shards | None
    changing: pd.Index
    """The embryos whose `{label}` changes from frame to frame."""

    @property
    def holds_out(self) -> bool:
        return bool(self.config.test_where or self.config.test_after)


def make_plan(config: BuildConfig, index: Index, imaged: pd.DataFrame, old: Shards | None) -> BuildPlan:
    if old:
        kept = old.manifest
        config = replace(config, synthetic=config.synthetic or kept.synthetic)
        if not (config.test_where or config.test_after):
            config = replace(config, test_where=kept.test_where, test_after=kept.test_after)
    wanted = _inherit(config, index, old.manifest.preprocessing) if old else _resolve(config, index)
    metadata, unmatched, classes = make_metadata(config, imaged, old)
    config = replace(config, classes=classes)
    present = metadata.drop([rejection.embryo for rejection in unmatched], errors="ignore")
    check_given(present, link_patients(present))
    if config.test_where or config.test_after:
        held = held_out(present, config.test_where, config.test_after)
        metadata.loc[held.index[held], "split"] = "test"
    damaged = {rejection.embryo for rejection in index.unreadable}
    unmatched = [rejection for rejection in unmatched if rejection.embryo not in damaged]
    return BuildPlan(
        config, wanted, metadata, index.unreadable + unmatched, old, imaged.index[imaged["changes"] == 1]
    )


def _resolve(config: BuildConfig, index: Index) -> Preprocessing:
    """The options' preprocessing; what they leave open is taken from the frames."""
    crop = config.crop or ("none" if config.tile else "detect")
    planes = _planes(config.planes, index)
    colour = crop == "none" and planes == (0,)
    if config.tile and not colour:
        raise UserError("Tiles are cut from images of one plane: take {focal} out of --pattern.")
    return Preprocessing(
        size=config.size or PAPER_SIZE,
        channels=3 if colour else len(planes),
        colour=colour,
        planes=() if colour else planes,
        hpi=config.hours() or (PAPER_HPI if index.has("hpi") or index.has("run") else ()),
        tolerance=config.tolerance or TOLERANCE,
        bit_depth=config.bit_depth,
        crop=crop,
        window=_window(config.crop_size, index),
        detector=detector_hash(config.detector),
        tiling=_tiling(config),
    )


def _inherit(config: BuildConfig, index: Index, old: Preprocessing) -> Preprocessing:
    """The old shards' preprocessing, which options may repeat but not change. Times may be added."""
    given = {
        "size": (config.size, old.size),
        "crop": (config.crop, old.crop),
        "planes": (tuple(sorted(set(config.planes))), old.planes or (0,)),
        "tolerance": (config.tolerance, old.tolerance),
        "crop_size": (_window(config.crop_size, index), old.window),
        "tile": (_tiling(config), old.tiling),
        "hpi": (bool(config.hpi), bool(old.hpi)),
    }
    for name, (new, kept) in given.items():
        if new and new != kept:
            raise UserError(
                f"The old shards were built with another {flag(name)}: leave it out with --extend."
            )
    return replace(
        old, bit_depth=config.bit_depth or old.bit_depth, hpi=tuple(sorted({*old.hpi, *config.hours()}))
    )


def _tiling(config: BuildConfig) -> Tiling | None:
    if not config.tile:
        return None
    return Tiling(side=config.tile, min_tissue=config.min_tissue, max_tiles=config.max_tiles)


def _planes(asked: tuple[float, ...], index: Index) -> tuple[float, ...]:
    if absent := set(asked) - set(index.planes):
        choices = ", ".join(f"{plane:g}" for plane in index.planes)
        raise UserError(f"No embryo has the focal plane {min(absent):g}: choose --planes from {choices}.")
    _, central = index.central_planes()
    return tuple(sorted(set(asked))) or central


def _window(crop_size: int | None, index: Index) -> float | None:
    """`crop_size` as a share of the first frame, so that it scales to frames of other sizes."""
    if crop_size is None:
        return None
    for frames in map(index.frames, index.names()):
        try:
            side: int = min(read_frame(frames[0], colour=False).shape)
        except (Unreadable, OSError):
            continue
        if crop_size > side:
            raise UserError(
                f"--crop-size {crop_size} is larger than the frames, which are {side} px: lower it."
            )
        return crop_size / side
    return None
