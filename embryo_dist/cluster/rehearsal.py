"""A short default `train` on synthetic images, as `doctor` runs it: a command of its own, to its report."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import pandas as pd

from embryo_dist.config.schema import to_yaml
from embryo_dist.config.shards import BuildConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest.build import build_shards
from embryo_dist.runs import Run
from embryo_dist.training.defaults import BATCH_A_DEVICE
from embryo_dist.training.fast.self_check import SELF_CHECK

STEPS_AN_EPOCH, EPOCHS, TIMED_EPOCHS = 7, 5, 3
"""The CUDA graph is captured at step 12, so the timed epochs replay it, after a checkpoint."""
HELD_OUT = 24


@dataclass(frozen=True)
class Rehearsal:
    self_checks: list[str]
    views_per_second: float | None
    """Only the first node knows it."""


def workload(on_gpu: bool) -> tuple[str, int]:
    """The backbone and its size: the defaults, or what a CPU gets through in seconds."""
    return ("resnet50", 224) if on_gpu else ("cbr-tiny", 16)


def make_shards(folder: Path, ranks: int, size: int) -> Path:
    """The same on every node. Each image is smooth noise, a little brighter for one class."""
    splits = np.repeat(
        ["train", "val", "test"], [STEPS_AN_EPOCH * BATCH_A_DEVICE * ranks, HELD_OUT, HELD_OUT]
    )
    labels = pd.DataFrame(
        {"embryo": range(len(splits)), "split": splits, "viability": np.arange(len(splits)) % 2}
    )
    labels.to_csv(folder / "labels.csv", index=False)
    (folder / "images").mkdir()
    random = np.random.default_rng(0)
    for number in range(len(splits)):
        noise = random.integers(200, size=(16, 16, 3), dtype=np.uint8) + 40 * (number % 2)
        cv2.imwrite(str(folder / "images" / f"{number}.bmp"), cv2.resize(noise, (size, size)))
    options = BuildConfig(
        images=folder / "images",
        labels=folder / "labels.csv",
        group_by="embryo",
        crop="none",
        size=size,
        synthetic=True,
        out=folder / "shards",
    )
    with redirect_stdout(io.StringIO()):
        build_shards(options)
    return options.out


def rehearse(shards: Path, backbone: str, out: Path, devices: int, *, all_nodes: bool) -> Rehearsal:
    """Raises UserError with the command's last line if it fails. It takes no verdict from the cache."""
    config = TrainConfig(
        data=str(shards),
        out=out,
        backbone=backbone,
        pretrained=False,
        lr=1e-5,
        epochs=EPOCHS,
        devices=devices,
        checkpoint_every=2 * STEPS_AN_EPOCH,
        wandb="disabled",
    )
    (file := out.with_suffix(".yaml")).write_text(to_yaml(config))
    environment = os.environ | {"EMBRYO_DIST_CACHE": str(shards.parent / "cache")}
    done = subprocess.run(
        [sys.executable, "-P", "-m", "embryo_dist", "train", "--config", str(file)],
        env=environment if all_nodes else environment | {"NNODES": "1", "NODE_RANK": "0"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        *_, last = f"status {done.returncode}\n{done.stderr}".strip().splitlines()
        raise UserError(last.removeprefix("embryo-dist: "))
    checks = re.findall(rf"^{SELF_CHECK} (.*)", done.stdout, re.MULTILINE)
    history = Run(out).metrics() if Run(out).metrics_file.exists() else []
    timed = [each for each in history if "loss" in each and each["epoch"] > EPOCHS - TIMED_EPOCHS]
    return Rehearsal(checks, median(each["views_per_second"] for each in timed) if timed else None)
