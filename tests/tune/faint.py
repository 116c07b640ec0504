"""Synthetic shards hard enough that different runs get different scores."""

import numpy as np
import pandas as pd

from tests import packing


def faint_shards(folder):
    random, number = np.random.default_rng(0), np.arange(80)
    brightness = 100 + 20 * (number % 2 + random.normal(size=80))
    pixels = (brightness[:, None, None, None] + random.normal(0, 25, (80, 32, 32, 3))).clip(0, 255)
    samples = pd.DataFrame({
        "embryo": [f"e{n}" for n in number],
        "patient": [f"p{n // 2}" for n in number],
        "split": np.repeat(["train", "val", "test"], [32, 24, 24]),
        "viability": np.array(["nonviable", "viable"])[number % 2],
    })  # fmt: skip
    return packing.pack(folder, pixels.astype(np.uint8), samples)
