"""Open a folder of shards and read samples from its tars by offset."""

import hashlib
import io
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import FORMAT, Manifest
from embryo_dist.shards.storage import Damaged, Folder, ObjectStore
from embryo_dist.tables import read_table

Pixels = NDArray[np.uint8]

REMOTE_SHARDS_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Shards:
    location: str
    manifest: Manifest
    fingerprint: str
    """Equal for equal shards, wherever they are kept."""
    samples: pd.DataFrame
    """samples.csv. `hpi` is a float (NaN for one moment), `offset` an integer, the rest text."""

    def __reduce__(self) -> tuple[type["Shards"], tuple[object, ...]]:
        """Ranks are sent the fields, and none of what is cached."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> tuple[int, int, int]:
        """One sample's height, width and channels."""
        stored = self.manifest.preprocessing
        return stored.size, stored.size, stored.channels

    @cached_property
    def storage(self) -> Folder | ObjectStore:
        return _storage(self.location, frozenset(shard.sha256 for shard in self.manifest.shards))

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's shard number, offset and checksum."""
        numbers = pd.Index([shard.name for shard in self.manifest.shards]).get_indexer(self.samples["shard"])
        return numbers, self.samples["offset"].to_numpy(), self.samples["crc32"].to_numpy(np.int64)

    def read(self, rows: NDArray[np.int64], out: Pixels | None = None) -> Pixels:
        """The pixels of these rows of `samples`, as [rows, height, width, channels]. Thread-safe.

        Every read is checked against the sample's checksum: a tar can be replaced while a run streams it.
        """
        rows = np.asarray(rows, np.int64)
        pixels = np.empty((len(rows), *self.shape), np.uint8) if out is None else out
        numbers, offsets, checksums = self._places
        by_shard: dict[int, list[int]] = {}
        for place, number in enumerate(numbers[rows].tolist()):
            by_shard.setdefault(number, []).append(place)

        def read_shard(number: int) -> None:
            shard, places = self.manifest.shards[number], by_shard[number]
            outs = [pixels[place] for place in places]
            self.storage.read_into(shard, offsets[rows[places]].tolist(), outs)
            for checksum, sample in zip(checksums[rows[places]].tolist(), outs, strict=True):
                if checksum != zlib_ng.crc32(sample.data):
                    raise Damaged(f"Shard {shard.name}", "is damaged, or has been overwritten")

        if isinstance(self.storage, ObjectStore) and len(by_shard) > 1:
            with ThreadPoolExecutor(REMOTE_SHARDS_AT_ONCE) as pool:
                list(pool.map(read_shard, by_shard))
        else:
            for number in by_shard:
                read_shard(number)
        return pixels

    def rejected(self) -> pd.DataFrame:
        """rejected.csv: `embryo`, `reason`, `hpi`, `detail`, and the labels where they are known."""
        return read_table(io.BytesIO(self.storage.read_bytes("rejected.csv")))


def _storage(location: str, hashes: frozenset[str] = frozenset()) -> Folder | ObjectStore:
    return ObjectStore(location, hashes) if "://" in location else Folder(location)


def open_shards(location: str | Path) -> Shards:
    """Open shards, checking all that can be checked without reading a tar."""
    storage = _storage(str(location))
    try:
        text = storage.read_bytes("manifest.json")
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{location} holds no manifest.json: make or finish shards with `embryo-dist shards build`."
        ) from None
    manifest = _parse_manifest(text, location)
    sizes = storage.sizes()
    for shard in manifest.shards:
        if not re.fullmatch(r"\w[\w.-]*\.tar", shard.name) or not re.fullmatch("[0-9a-f]{64}", shard.sha256):
            raise Damaged(f"The manifest's entry {shard.name!r}", "is not a tar in the shards' own folder")
        if shard.name not in sizes:
            raise Damaged(f"Shard {shard.name}", "is missing")
        if (size := sizes[shard.name]) != shard.bytes:
            how = "is cut off" if size < shard.bytes else "has grown"
            raise Damaged(f"Shard {shard.name}", f"{how} ({size:,} bytes, not {shard.bytes:,})")
    table = storage.read_bytes("samples.csv") if "samples.csv" in sizes else b""
    if hashlib.sha256(table).hexdigest() != manifest.samples_sha256:
        raise Damaged(f"{location}/samples.csv", "is missing or has been changed")
    samples = read_table(io.BytesIO(table))
    samples = samples.assign(hpi=pd.to_numeric(samples["hpi"]), offset=samples["offset"].astype(np.int64))
    shards = Shards(str(location), manifest, hashlib.sha256(text).hexdigest(), samples)
    _check_places(shards)
    return shards


def _parse_manifest(text: bytes, location: str | Path) -> Manifest:
    try:
        values = json.loads(text)
        version = values["format"]
        if version in range(1, FORMAT + 1):
            return Manifest(**values)
    except (ValueError, KeyError, TypeError, UserError):
        raise Damaged(f"{location}/manifest.json", "is damaged, or is not embryo-dist's") from None
    raise UserError(f"{location} has shards of format {version}: upgrade embryo-dist.")


def _check_places(shards: Shards) -> None:
    listed = {shard.name: shard for shard in shards.manifest.shards}
    found = shards.samples.groupby("shard")["offset"].agg(["size", "min", "max"])
    if odd := set(listed) ^ set(found.index):
        raise Damaged(f"Shard {min(odd)!r}", "is in only one of samples.csv and the manifest")
    for name, count, first, last in found.itertuples():
        if count != listed[name].count or first < 0 or last + math.prod(shards.shape) > listed[name].bytes:
            raise Damaged(f"Shard {name}", "does not hold what samples.csv says")
