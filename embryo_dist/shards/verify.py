"""`shards verify`: read every byte, and check it against the manifest and samples.csv."""

import hashlib
import math
import tarfile
from typing import IO

from embryo_dist.config.shards import VerifyConfig
from embryo_dist.errors import UserError
from embryo_dist.shards.copies import group_copies, image_hashes
from embryo_dist.shards.identifiers import loose
from embryo_dist.shards.manifest import Shard
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.shards.storage import Damaged
from embryo_dist.terminal import say, track
from embryo_dist.threads import cores, read_ahead

SHARDS_AT_ONCE = 8
_CHUNK = 2**20


class _Hashing:
    """A file that hashes what is read from it, so that one pass checks both bytes and members."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        data = self.file.read(size)
        self.digest.update(data)
        return data


def verify_shards(config: VerifyConfig) -> Shards:
    shards = open_shards(config.shards)
    samples, listed = shards.samples, shards.manifest.shards
    by_shard = samples.groupby("shard")

    def read(shard: Shard) -> tuple[dict[str, int], str]:
        with shards.storage.open(shard.name) as file:
            return _read_through(file)

    found = read_ahead(read, listed, threads=min(cores(), SHARDS_AT_ONCE), window=SHARDS_AT_ONCE)
    for shard, (ends, digest) in zip(listed, track(found, "verifying", len(listed)), strict=True):
        if digest != shard.sha256:
            raise Damaged(f"Shard {shard.name}", "is damaged (its hash is not the manifest's)")
        rows = by_shard.get_group(shard.name)
        expected = dict(zip(rows["key"] + ".npy", rows["offset"] + math.prod(shards.shape), strict=True))
        if ends != expected or (rows["split"] != shard.split).any():
            raise Damaged(f"Shard {shard.name}", "does not hold what samples.csv says")
    check_splits_apart(shards)
    say(f"{config.shards} is whole: {len(samples):,} samples in {len(listed)} shards.")
    return shards


def check_splits_apart(shards: Shards) -> None:
    """Refuse shards whose splits share a patient or an image, as builds of format 1 could."""
    samples = shards.samples
    sharing = {
        "A patient": samples["patient"].map(loose if shards.manifest.group_by == "patient" else str),
        "A copy of an image": group_copies(image_hashes(shards)),
    }
    for what, groups in sharing.items():
        if (samples["split"].groupby(groups).nunique() > 1).any():
            raise UserError(f"{what} is in two splits of {shards.location}: build the shards again.")


def _read_through(file: IO[bytes]) -> tuple[dict[str, int], str]:
    """Where each member of a tar ends, and the tar's hash."""
    hashing = _Hashing(file)
    try:
        with tarfile.open(fileobj=hashing, mode="r|", bufsize=2**16) as tar:  # type: ignore[call-overload]
            ends = {member.name: member.offset_data + member.size for member in tar}
    except tarfile.TarError:
        ends = {}
    while hashing.read(_CHUNK):
        pass
    return ends, hashing.digest.hexdigest()
