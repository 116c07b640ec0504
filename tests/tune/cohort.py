"""A synthetic cohort with a column of every kind, and cross-validations of it."""

import numpy as np
import pandas as pd

from embryo_dist import CrossvalConfig, crossval
from embryo_dist.tables import read_table
from tests import packing

FROZEN = {"backbone": "cbr-tiny", "unfreeze": 0, "folds": 3, "wandb": "disabled"}


def cohort(count=120, *, prefix="", seed=0):
    """Pixels and samples, three embryos a patient. Brightness shows the grades, faintly."""
    random, number = np.random.default_rng(seed), np.arange(count)
    merit, patient = random.normal(size=count), number // 3

    def graded(*grades):
        noisy = pd.Series(merit + random.normal(0, 0.6, count))
        return pd.qcut(noisy, len(grades), labels=grades).astype(str)

    pixels = 120 + 15 * merit[:, None, None, None] + random.normal(0, 20, (count, 16, 16, 3))
    samples = pd.DataFrame({
        "embryo": [f"{prefix}e{n}" for n in number],
        "patient": [f"{prefix}p{n}" for n in patient],
        "split": np.array(["train", "val", "test"])[np.digitize(number / count, [0.6, 0.8])],
        "viability": graded("nonviable", "viable"),
        "grade": graded("c", "b", "a"),
        "gardner": graded("3", "4", "5") + graded("c", "b", "a") + graded("c", "b", "a"),
        "diameter": (150 + 10 * merit + random.normal(0, 5, count)).round(1).astype(str),
        "age": np.where(patient % 6, (25 + patient * 7 % 17).astype(str), ""),
        "clinic": np.array(["east", "north", "south"])[patient % 3],
        "transfer": np.array(["1", "1", "2"])[number % 3],
        "implanted": graded("0", "1"),
    })  # fmt: skip
    samples["implanted"] = (
        samples["implanted"].astype(int).groupby([patient, samples["transfer"]]).transform("sum")
    )
    return pixels.clip(0, 255).astype(np.uint8), samples.astype(str)


def cohort_shards(folder, **options):
    return packing.pack(folder, *cohort(**options))


def cross_validate(data, out, **options):
    """Its results, and its predictions by embryo."""
    results = crossval(CrossvalConfig(data=data, out=out, **FROZEN | options))
    return results, read_table(out / "predictions.csv").set_index("embryo")
