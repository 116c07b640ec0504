"""Pack samples into WebDataset tars.

The standard library writes them, because importing webdataset imports torch.
"""

import hashlib
import io
import tarfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from zlib_ng import zlib_ng

from embryo_dist.files import atomic
from embryo_dist.shards.manifest import SPLITS, Shard
from embryo_dist.shards.reading import Pixels
from embryo_dist.terminal import Progress

SHARD_BYTES = 256 * 2**20
MOST_SAMPLES = 10_000


def shuffled(samples: pd.DataFrame) -> pd.DataFrame:
    """Split by split, and within each in an order that says nothing of patient or class."""
    names = zip(samples["embryo"], samples["hpi"], strict=True)
    rank = np.fromiter((hashlib.sha256(f"{name} {hpi}".encode()).digest()[:8] for name, hpi in names), "S8")
    order = np.lexsort((rank, pd.Index(SPLITS).get_indexer(samples["split"])))
    return samples.iloc[order].reset_index(drop=True)


def write_shards(
    samples: pd.DataFrame, read: Callable[[int], Pixels], out: Path
) -> tuple[pd.DataFrame, tuple[Shard, ...]]:
    """Write `read(row)` for each row. Returns each row's key, shard, offset and checksum, and the shards."""
    offsets, checksums = np.zeros((2, len(samples)), np.int64)
    at_most = int(np.clip(SHARD_BYTES // read(0).nbytes, 1, MOST_SAMPLES))
    for stale in (tar for split in SPLITS for tar in out.glob(f"{split}-{'[0-9]' * 6}.tar")):
        stale.unlink()  # A killed build may have packed other inputs.
    shards = []
    with Progress("packing", len(samples)) as progress:
        for split in SPLITS:
            rows = np.flatnonzero(samples["split"] == split)
            for number, start in enumerate(range(0, len(rows), at_most)):
                path, members = out / f"{split}-{number:06}.tar", rows[start : start + at_most]
                with atomic(path) as scratch, tarfile.open(scratch, "w", format=tarfile.USTAR_FORMAT) as tar:
                    for row in members:
                        offsets[row], checksums[row] = _add(tar, _key(row), read(row))
                        progress.advance()
                with path.open("rb") as written:
                    digest = hashlib.file_digest(written, "sha256").hexdigest()
                size = path.stat().st_size
                shards.append(
                    Shard(name=path.name, split=split, count=len(members), bytes=size, sha256=digest)
                )
    names = pd.Index([shard.name for shard in shards]).repeat([shard.count for shard in shards])
    keys = [_key(row) for row in range(len(samples))]
    return pd.DataFrame({"key": keys, "shard": names, "offset": offsets, "crc32": checksums}), tuple(shards)


def _key(row: int) -> str:
    return f"{row:09}"


def _add(tar: tarfile.TarFile, key: str, pixels: Pixels) -> tuple[int, int]:
    pixels = np.ascontiguousarray(pixels)
    np.save(member := io.BytesIO(), pixels)
    header = tarfile.TarInfo(f"{key}.npy")  # It has no owner and no time.
    header.size = member.tell()
    offset = tar.offset + tarfile.BLOCKSIZE + header.size - pixels.nbytes
    member.seek(0)
    tar.addfile(header, member)
    return offset, zlib_ng.crc32(pixels.data)
