"""`shards build`: list frames, cut samples, split by patient, pack."""

import functools
import itertools
import json
import os
from dataclasses import replace

from embryo_dist import __version__
from embryo_dist.config.schema import to_values
from embryo_dist.config.shards import BuildConfig
from embryo_dist.files import atomic, make_folder, write_text
from embryo_dist.ingest import findings
from embryo_dist.ingest.build_record import check_done, describe_build
from embryo_dist.ingest.crop.cutting import cut, make_cutter
from embryo_dist.ingest.crop.survey import fitted
from embryo_dist.ingest.crop.tiles import find_masks
from embryo_dist.ingest.packing import pack
from embryo_dist.ingest.plan import make_plan
from embryo_dist.ingest.sources.index import Index, scan
from embryo_dist.ingest.sources.moments import moments
from embryo_dist.ingest.staging import open_staging, remove_staging
from embryo_dist.outputs import SHARDS, check_output, claimed
from embryo_dist.shards.manifest import BUILD_RECORD, FORMAT
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.terminal import say, track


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
        cutter = make_cutter(config, plan.wanted, set(imaged.index), masks)
        total = len(embryos) * max(len(plan.wanted.hpi), 1)
        chosen = functools.partial(moments, index, plan.wanted, embryos)
        record = describe_build(plan, track(chosen(), "choosing", total), masks)
        with claimed(SHARDS, out):
            if (out / "manifest.json").exists():
                check_done(record, plan, embryos)
                remove_staging(out)
                return open_shards(out)
            write_text(out / BUILD_RECORD, json.dumps(to_values(record), indent=1))
            findings.announce(plan.wanted, len(embryos))
            added = embryos.difference(old.samples["embryo"]) if old else embryos
            cutter = fitted(cutter, index, added or embryos, old.manifest.preprocessing if old else None)
            with open_staging(out, record.samples_key(f"{__version__} {FORMAT}")) as staging:
                if done := staging.done():
                    say(f"resuming from {done:,} of {total:,}")
                left = track(itertools.islice(chosen(), done, None), "cropping", total - done)
                staging.fill(cut(cutter, left, config.threads(), hashes=True))
                _list_unmatched(index, config)
                pack(replace(plan, wanted=cutter.wanted), staging)
            remove_staging(out)
    say(f"Wrote {out}. Look through contact_sheet.png before you train.")
    return open_shards(out)


def _list_unmatched(index: Index, config: BuildConfig) -> None:
    (config.out / "unmatched.txt").unlink(missing_ok=True)
    if next(index.unmatched(), None):
        with atomic(config.out / "unmatched.txt") as scratch, scratch.open("w", encoding="utf-8") as listing:
            listing.writelines(f"{os.path.relpath(path, config.images)}\n" for path in index.unmatched())
