"""Finished runs made in a moment: a random encoder under a fitted classifier."""

import numpy as np
import pandas as pd
import torch

from embryo_dist import TrainConfig, train
from embryo_dist.distributed.world import World
from embryo_dist.runs import Run
from embryo_dist.tables import read_table, write_table
from tests import packing

CPU = World(torch.device("cpu"))


def clinic(folder, *, prefix="", count=120, size=16, seed=0, **columns):
    """Synthetic shards with a clinic's columns. Class shows as brightness, too faintly to be sure."""
    random = np.random.default_rng(seed)
    number = np.arange(count)
    viable = number % 2
    level = 110 + 20 * viable + random.normal(0, 10, count)
    pixels = (level[:, None, None, None] + random.normal(0, 10, (count, size, size, 3))).astype(np.uint8)
    samples = pd.DataFrame({
        "embryo": [f"{prefix}e{n}" for n in number],
        "patient": [f"{prefix}p{n // 4}" for n in number],
        "split": np.array(["train", "val", "test"])[number * 3 // count],
        "viability": np.array(["nonviable", "viable"])[viable],
        "grade": np.array(list("abcd"))[2 - 2 * viable + random.integers(0, 2, count)],
        "site": np.where(number // 4 % 5, "north", "south"),
    } | columns)  # fmt: skip
    return packing.pack(folder, pixels, samples)


def finish(data, out, *, backbone="cbr-tiny", ancestors=(), **options):
    usual = {"backbone": backbone, "pretrained": False, "unfreeze": 0, "wandb": "disabled"}
    train(TrainConfig(data=data, out=out, **usual, **options))
    run = Run(out)
    inherited = pd.DataFrame({"patient": list(ancestors), "split": "train"})
    write_table(pd.concat([read_table(run.patients_file), inherited]), run.patients_file)
    return run
