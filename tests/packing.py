"""Small synthetic shards, packed directly for tests that are not about building them."""

import hashlib
import io
import json
import tarfile
import zlib

import numpy as np
import pandas as pd

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import to_values
from embryo_dist.shards.manifest import Manifest, Shard
from embryo_dist.tables import write_table


def blobs(folder, counts=(48, 24, 24), *, size=32, channels=3, classes=("nonviable", "viable"), prefix=""):
    """Noise with a disc whose radius tells the class. `counts` are embryos in train, val and test.

    Another `prefix` gives other embryos: other ids, and other noise.
    """
    random = np.random.default_rng(zlib.crc32(prefix.encode()))
    number = np.arange(sum(counts))
    kind = number % len(classes)
    split = np.repeat(["train", "val", "test"], counts)
    y, x = np.mgrid[:size, :size] / size - 0.5
    radius = 0.15 + 0.25 * kind / max(len(classes) - 1, 1) + random.normal(0, 0.02, len(kind))
    discs = np.hypot(x, y)[None, :, :, None] < radius[:, None, None, None]
    pixels = (80 + 60 * discs + random.normal(0, 20, (len(kind), size, size, channels))).clip(0, 255)
    samples = pd.DataFrame({
        "embryo": [f"{prefix}e{n}" for n in number],
        "patient": [f"{prefix}{s}{n // 4}" for n, s in zip(number, split, strict=True)],
        "split": split,
        "viability": np.array(classes)[kind],
    })  # fmt: skip
    return pack(folder, pixels.astype(np.uint8), samples)


def pack(folder, pixels, samples, *, colour=False):
    """Shards of `pixels` [n, size, size, channels]; `samples` has embryo, patient, split and labels."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = [name for name in samples if name not in ("embryo", "patient", "cycle", "split", "hpi")]
    samples = samples.assign(key=[f"{n:08}" for n in range(len(samples))], x="", y="", shard="", offset=0)
    samples["hpi"] = samples.get("hpi", np.nan)
    shards = []
    for split, members in samples.groupby("split"):
        path = folder / f"{split}-000000.tar"
        with tarfile.open(path, "w") as tar:
            for row, key in members["key"].items():
                np.save(member := io.BytesIO(), pixels[row])
                header = tarfile.TarInfo(f"{key}.npy")
                header.size = member.tell()
                start = tar.offset + tarfile.BLOCKSIZE + header.size - pixels[row].nbytes
                samples.loc[row, ["shard", "offset"]] = path.name, start
                member.seek(0)
                tar.addfile(header, member)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        shards.append(
            Shard(name=path.name, split=split, count=len(members), bytes=path.stat().st_size, sha256=digest)
        )
    write_table(samples, folder / "samples.csv")
    write_table(pd.DataFrame(columns=["embryo", "reason", "hpi"]), folder / "rejected.csv")
    times = tuple(sorted(samples["hpi"].dropna().unique()))
    manifest = Manifest(
        synthetic=True,
        preprocessing=Preprocessing(
            size=pixels.shape[1], channels=pixels.shape[3], colour=colour, hpi=times, crop="none"
        ),
        labels={name: tuple(sorted(set(samples[name]) - {""})) for name in labels},
        shards=tuple(shards),
        samples_sha256=hashlib.sha256((folder / "samples.csv").read_bytes()).hexdigest(),
    )
    (folder / "manifest.json").write_text(json.dumps(to_values(manifest)))
    return folder
