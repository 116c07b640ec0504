"""What a build was made from, so that the same command finds it done and any other is refused."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import record, to_values
from embryo_dist.errors import UserError
from embryo_dist.ingest.crop.tiles import Mask
from embryo_dist.ingest.frames import Moment, Rejection
from embryo_dist.ingest.labels.metadata import owners
from embryo_dist.ingest.plan import BuildPlan
from embryo_dist.shards.manifest import BUILD_RECORD
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.terminal import say

UNCOMPARED = (
    "An earlier release built it, so only its preprocessing, embryos and labels were compared, and it is "
    "never changed: for other frames, crops or --seed, choose a new --out."
)


@record
class BuildRecord:
    """Compared field by field, so a new field with a default leaves old ones equal."""

    images: str
    """A hash of the chosen frames, the masks and the given centres."""
    preprocessing: Preprocessing
    keep_empty: bool
    metadata: str
    """A hash of the patients, splits and labels, and of the ids that match nothing."""
    extends: str | None
    """The fingerprint of the old shards."""
    seed: int
    group_by: str
    test_where: str | None
    test_after: str | None
    synthetic: bool

    def samples_key(self, version: str) -> str:
        """Equal for builds that cut the same samples, whatever their labels and splits."""
        return _hash([version, self.images, to_values(self.preprocessing), self.keep_empty])[:16]


def describe_build(
    plan: BuildPlan, chosen: Iterable[Moment | Rejection], masks: Mapping[str, Mask]
) -> BuildRecord:
    config = plan.config

    def images() -> Iterator[object]:
        """Named values only: a whole object would change with every field that is added to its class."""
        yield config.centres and config.centres.read_bytes().hex()
        for mask in masks.values():
            yield _file_state(mask.path), mask.classes, mask.share
        for moment in chosen:
            yield moment.embryo, moment.hpi
            for frame in filter(None, (*moment.frames, moment.guide) if isinstance(moment, Moment) else ()):
                yield _file_state(frame.path), frame.part, frame.hpi, frame.label

    return BuildRecord(
        images=_hash(images()),
        preprocessing=plan.wanted,
        keep_empty=config.keep_empty,
        metadata=_hash([plan.metadata.to_csv(), [rejection.embryo for rejection in plan.unmatched]]),
        extends=plan.old.fingerprint if plan.old else None,
        seed=config.seed,
        group_by=config.group_by,
        test_where=config.test_where,
        test_after=config.test_after,
        synthetic=config.synthetic,
    )


def check_done(wanted: BuildRecord, plan: BuildPlan, embryos: set[str]) -> None:
    """Say that the finished shards in `--out` are this build's, or refuse them. This writes nothing."""
    out = plan.config.out
    built, path = open_shards(out), out / BUILD_RECORD
    text = path.read_text("utf-8") if path.exists() else ""
    if _parsed(text) == wanted:
        say(f"{out} is already done.")
    elif text.isalnum() and _matches_contents(built, plan, embryos):
        say(f"{out} is already done. {UNCOMPARED}")
    else:
        raise UserError(f"{out} holds shards of other options, images or labels: choose a new --out.")


def _parsed(text: str) -> BuildRecord | None:
    try:
        return BuildRecord(**json.loads(text))
    except (ValueError, TypeError, UserError):  # Another release's, or damaged.
        return None


def _matches_contents(built: Shards, plan: BuildPlan, embryos: set[str]) -> bool:
    """Up to 0.3.0 the record was a bare hash, so such shards are judged by their manifest and tables."""
    config, manifest, samples = plan.config, built.manifest, built.samples
    stored, wanted = manifest.preprocessing, plan.wanted
    # A build fits the camera and the window to its embryos.
    wanted = replace(wanted, camera=stored.camera, window=wanted.window or stored.window)
    if wanted.colour and stored.planes == (0,):  # Every image turned out to be grey.
        wanted = replace(wanted, colour=False, channels=1, planes=(0,))
    options = wanted, config.synthetic, config.test_where, config.test_after
    if options != (stored, manifest.synthetic, manifest.test_where, manifest.test_after):
        return False

    found = samples.set_index(owners(samples)).drop(plan.changing, errors="ignore")
    found = found.reindex(columns=plan.metadata.columns)
    given = plan.metadata.reindex(found.index)
    given["split"] = given["split"].where(given["split"] != "", found["split"].array)
    if (given != found).any(axis=None) or set(manifest.labels) - {*given, "mask"}:
        return False

    old, held = set(owners(plan.old.samples) if plan.old else ()), set(owners(samples))
    unknown = embryos - held - set(built.rejected()["embryo"])
    # --extend keeps a renamed embryo under its old id, so only its patient can be recognised.
    added, gone = (set(plan.metadata["patient"].reindex(list(ids))) for ids in (unknown, old - embryos))
    return held <= embryos | old and added <= gone


def _file_state(path: str | Path) -> object:
    try:
        status = os.stat(path)
    except OSError:  # A dead link, which becomes a rejection.
        return str(path)
    return str(path), status.st_size, status.st_mtime_ns


def _hash(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(f"{json.dumps(value)}\n".encode())
    return digest.hexdigest()
