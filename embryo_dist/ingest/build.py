"""`shards build`: list frames, cut samples, split by patient, pack."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from embryo_dist import __version__
from embryo_dist.config.shards import BuildConfig
from embryo_dist.errors import UserError
from embryo_dist.files import atomic, make_folder, write_text
from embryo_dist.ingest import findings
from embryo_dist.ingest.crop.cutting import Cutter
from embryo_dist.ingest.crop.tiles import Mask, find_masks
from embryo_dist.ingest.frames import Moment, Rejection
from embryo_dist.ingest.packing import pack
from embryo_dist.ingest.plan import BuildPlan, make_plan
from embryo_dist.ingest.sources.index import Index, scan
from embryo_dist.ingest.sources.moments import moments
from embryo_dist.ingest.staging import open_staging
from embryo_dist.outputs import SHARDS, check_output, claimed
from embryo_dist.shards.manifest import BUILD_RECORD, FORMAT
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.terminal import say, track

_RECORD_VERSION = "0.1.0"
"""Not the package's version: a later release must know a finished folder, though it cuts a spool again."""


def build_shards(config: BuildConfig) -> Shards:
    """Build shards in `config.out`. The same call again carries on, or finds them done."""
    out = config.out
    check_output(SHARDS, out, [config.images, config.extend])
    make_folder(out)
    old = open_shards(config.extend) if config.extend else None
    with scan(config, tiled=bool(config.tile or (old and old.manifest.preprocessing.tiling))) as index:
        imaged = index.embryos()
        plan = make_plan(config, index, imaged, old)
        embryos = set(imaged.index.intersection(plan.metadata.index))
        masks = find_masks(config, plan.metadata)
        cutter = Cutter.of(config, plan.wanted, set(imaged.index), masks)
        total = len(embryos) * max(len(plan.wanted.hpi), 1)
        frames = _frames_hash(plan, track(moments(index, plan.wanted, embryos), "choosing", total), masks)
        inputs = _inputs_hash(plan, frames)
        with claimed(SHARDS, out):
            if (out / "manifest.json").exists():
                if not (out / BUILD_RECORD).exists() or (out / BUILD_RECORD).read_text() != inputs:
                    raise UserError(
                        f"{out} holds shards of other options, images or labels: choose a new --out."
                    )
                (out / ".spool").unlink(missing_ok=True)
                say(f"{out} is already done.")
                return open_shards(out)
            write_text(out / BUILD_RECORD, inputs)
            findings.announce(plan.wanted, len(embryos))
            added = embryos.difference(old.samples["embryo"]) if old else embryos
            cutter = cutter.fitted(index, added or embryos, old.manifest.preprocessing if old else None)
            plan = replace(plan, wanted=cutter.cut_one.wanted)
            with open_staging(out / ".spool", f"{__version__} {FORMAT} {frames}") as staging:
                if done := staging.done():
                    say(f"resuming from {done:,} of {total:,}")
                left = itertools.islice(moments(index, plan.wanted, embryos), done, None)
                staging.fill(cutter.cut(track(left, "cropping", total - done)))
                _list_unmatched(index, config)
                pack(plan, staging)
            (out / ".spool").unlink()
    say(f"Wrote {out}. Look through contact_sheet.png before you train.")
    return open_shards(out)


def _frames_hash(plan: BuildPlan, chosen: Iterable[Moment | Rejection], masks: Mapping[str, Mask]) -> str:
    """Changes with anything that could change a sample."""

    def state(path: str | Path) -> object:
        try:
            status = os.stat(path)
        except OSError:  # A dead link, which becomes a rejection.
            return None
        return status.st_size, status.st_mtime_ns

    config = plan.config
    centres = config.centres and config.centres.read_bytes()
    digest = hashlib.sha256(repr((_RECORD_VERSION, plan.wanted, config.keep_empty, centres)).encode())
    for mask in masks.values():
        digest.update(repr((mask, state(mask.path))).encode())
    for moment in chosen:
        frames = (*moment.frames, moment.guide) if isinstance(moment, Moment) else ()
        files = [state(frame.path) for frame in frames if frame]
        digest.update(repr((moment, files)).encode())
    return digest.hexdigest()


def _inputs_hash(plan: BuildPlan, frames: str) -> str:
    """Changes with anything that could change the shards."""
    config = plan.config
    split = config.seed, config.group_by, config.test_where, config.test_after
    old = plan.old and plan.old.fingerprint
    inputs = frames, split, config.synthetic, plan.metadata.to_csv(), plan.unmatched, old
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _list_unmatched(index: Index, config: BuildConfig) -> None:
    (config.out / "unmatched.txt").unlink(missing_ok=True)
    if next(index.unmatched(), None):
        with atomic(config.out / "unmatched.txt") as scratch, scratch.open("w", encoding="utf-8") as listing:
            listing.writelines(f"{os.path.relpath(path, config.images)}\n" for path in index.unmatched())
