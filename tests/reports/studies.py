"""Synthetic shards with a column for every kind of task, each of which follows the images' brightness."""

import numpy as np
import pandas as pd
from scipy.special import expit

from tests import packing


def study(folder, *, prefix="", count=240, seed=0, shift=0.0):
    """A `shift` makes a site whose embryos are worse than they look."""
    random, number = np.random.default_rng(seed), np.arange(count)
    look, age = random.normal(size=count), random.integers(25, 45, count)[number // 4]
    pixels = 120 + 15 * look[:, None, None, None] + random.normal(0, 10, (count, 16, 16, 3))

    def graded(names):
        noisy = look - shift + random.normal(0, 0.6, count)
        return np.array(names, object)[np.digitize(noisy, [0] if len(names) == 2 else [-0.5, 0.5])]

    def gardner():
        return graded([*"234"]) + graded([*"cba"]) + graded([*"cba"])

    # Of a patient's four embryos, two are transferred together, one alone, and one is discarded.
    transfer = np.array(["first", "first", "second", ""])[number % 4]
    implants = (random.random(count) < expit(look - shift - (age - 35) / 4)) & (transfer != "")
    samples = pd.DataFrame({
        "embryo": [f"{prefix}embryo{n}" for n in number],
        "patient": [f"{prefix}patient{n // 4}" for n in number],
        "split": np.array(["train", "val", "test"])[number * 3 // count],
        "viability": graded(["nonviable", "viable"]),
        "second_look": np.where(number % 7, graded(["nonviable", "viable"]), ""),
        "quality": graded(["poor", "fair", "good"]),
        "grade": graded([*"cba"]),
        "gardner": gardner(),
        "panel": gardner(),
        "diameter": (150 + 20 * (look - shift) + random.normal(0, 10, count)).round(1).astype(str),
        "age": np.where(number // 4 % 9, age.astype(str), ""),
        "clinic": np.where(number // 4 % 3, "north", "south"),
        "record": [f"{prefix}record{n // 4}" for n in number],
        "transfer": transfer,
        "implanted": pd.Series(implants).groupby([number // 4, transfer]).transform("sum").astype(str),
    })  # fmt: skip
    return packing.pack(folder, pixels.clip(0, 255).astype(np.uint8), samples)
