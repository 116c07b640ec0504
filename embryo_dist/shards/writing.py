"""Write a folder of shards.

The standard library writes the WebDataset tars, because importing webdataset imports torch.
"""

import hashlib
import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from zlib_ng import zlib_ng

from embryo_dist.config.schema import to_values
from embryo_dist.files import atomic, file_sha256, write_text
from embryo_dist.shards.manifest import LEADING_COLUMNS, SPLITS, TRAILING_COLUMNS, Manifest, Shard
from embryo_dist.shards.reading import Pixels
from embryo_dist.tables import write_table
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
    samples: pd.DataFrame, labels: list[str], read: Callable[[int], Pixels], out: Path, **described: Any
) -> None:
    """Write the tars, samples.csv and, last, the manifest, which marks the shards as complete.

    `read(row)` gives a row's pixels. `described` holds the manifest's fields that `samples` does not tell.
    """
    samples = samples.assign(key=[f"{row:09}" for row in range(len(samples))])
    places, shards = _write_tars(samples, read, out)
    samples = samples.assign(**places)
    columns = [name for name in (*LEADING_COLUMNS, *labels, *TRAILING_COLUMNS) if name in samples]
    write_table(samples[columns], out / "samples.csv")
    manifest = Manifest(
        labels={name: tuple(sorted(set(samples[name].unique()) - {""})) for name in labels},
        shards=tuple(shards),
        samples_sha256=file_sha256(out / "samples.csv"),
        **described,
    )
    write_text(out / "manifest.json", json.dumps(to_values(manifest), indent=1, ensure_ascii=False))


def _write_tars(
    samples: pd.DataFrame, read: Callable[[int], Pixels], out: Path
) -> tuple[dict[str, np.ndarray], list[Shard]]:
    """Returns each row's shard, offset and checksum, and the shards."""
    keys, names = samples["key"].to_numpy(), np.empty(len(samples), object)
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
                        offsets[row], checksums[row] = _add(tar, keys[row], read(row))
                        progress.advance()
                names[members], size, digest = path.name, path.stat().st_size, file_sha256(path)
                shards.append(
                    Shard(name=path.name, split=split, count=len(members), bytes=size, sha256=digest)
                )
    return {"shard": names, "offset": offsets, "crc32": checksums}, shards


def _add(tar: tarfile.TarFile, key: str, pixels: Pixels) -> tuple[int, int]:
    pixels = np.ascontiguousarray(pixels)
    np.save(member := io.BytesIO(), pixels)
    header = tarfile.TarInfo(f"{key}.npy")  # It has no owner and no time.
    header.size = member.tell()
    offset = tar.offset + tarfile.BLOCKSIZE + header.size - pixels.nbytes
    member.seek(0)
    tar.addfile(header, member)
    return offset, zlib_ng.crc32(pixels.data)
