"""Small synthetic shards, from the real writer, for tests that are not about reading exports."""

import zlib

import numpy as np
import pandas as pd

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.shards.copies import central_image, digest_of, phash
from embryo_dist.shards.manifest import OWN_COLUMNS, REJECTED_COLUMNS
from embryo_dist.shards.writing import write_shards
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
    labels = [name for name in samples if name not in OWN_COLUMNS]
    images = [central_image(sample, colour) for sample in pixels]
    known = {"hpi": np.nan, "digest": [*map(digest_of, images)], "phash": [*map(phash, images)]}
    samples = samples.assign(**{name: value for name, value in known.items() if name not in samples})
    times = tuple(sorted(samples["hpi"].dropna().unique()))
    stored = Preprocessing(
        size=pixels.shape[1], channels=pixels.shape[3], colour=colour, hpi=times, crop="none"
    )
    write_table(pd.DataFrame(columns=REJECTED_COLUMNS), folder / "rejected.csv")
    write_shards(samples, labels, pixels.__getitem__, folder, synthetic=True, preprocessing=stored)
    return folder
