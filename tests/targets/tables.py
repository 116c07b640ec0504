"""Synthetic label tables, as shards and as the tasks that `train` would read from them."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from embryo_dist.config.training import TaskOptions
from embryo_dist.data.task import choose_task
from embryo_dist.shards.reading import open_shards
from tests import packing


def shards_of(folder, **columns):
    """Unless they are given, each embryo has a patient of its own and is in training."""
    count = max(len(cells) for cells in columns.values() if not isinstance(cells, str))
    usual = {"embryo": [f"e{n}" for n in range(count)], "patient": [f"p{n}" for n in range(count)]}
    samples = pd.DataFrame(usual | {"split": "train"} | columns)
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 1), np.uint8)
    return open_shards(packing.pack(Path(tempfile.mkdtemp(dir=folder)), pixels, samples))


def choose(shards, /, **options):
    chosen = choose_task(shards, TaskOptions(**options))
    chosen.check("all")
    return chosen


def cells(task, name):
    """In the order of the table."""
    samples = task.shards.samples.drop_duplicates("embryo")
    return list(samples.sort_values("embryo", key=lambda ids: ids.str[1:].astype(int))[name])


def clinic(counts=(96, 48, 48), seed=0):
    """A table with a column of every kind, and images. Each patient has a transfer of two embryos.

    A disc's radius tells `grade`, `diameter` and expansion, and its brightness tells ICM and TE.
    """
    random, count = np.random.default_rng(seed), sum(counts)
    size, light, owner = random.random(count), random.random(count), np.arange(count) // 2
    y, x = np.mgrid[:16, :16] / 16 - 0.47
    discs = np.hypot(x, y) < (0.15 + 0.3 * size)[:, None, None]
    pixels = 60 + discs * (50 + 90 * light)[:, None, None] + random.normal(0, 8, (count, 16, 16))
    age = random.integers(25, 45, count)[owner]
    implants = random.random(count) < 0.1 + 0.8 * size
    letters = np.array(list("cba"))
    samples = pd.DataFrame({
        "embryo": [f"embryo{n}" for n in range(count)],
        "patient": [f"patient{n}" for n in owner],
        "split": np.repeat(["train", "val", "test"], counts),
        "grade": letters[(3 * size).astype(int)],
        "diameter": np.where(np.arange(count) % 5 == 0, "", (120 + 80 * size).round(1).astype(str)),
        "gardner": [f"{int(2 + 3 * a)}{2 * letters[int(3 * b)]}" for a, b in zip(size, light, strict=True)],
        "age": age.astype(str),
        "transfer": "1",
        "sacs": np.bincount(owner, implants).astype(int)[owner].astype(str),
        "implanted": np.where(np.arange(count) % 7 == 0, "unknown", np.where(implants, "yes", "no")),
    })  # fmt: skip
    return pixels.clip(0, 255).astype(np.uint8)[..., None], samples
