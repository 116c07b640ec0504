"""Time the report on synthetic scores, with every section on: python benchmarks/report.py [TEST_EMBRYOS ...]

The model is a ResNet-50 at 224 px. The features are made up, so its only passes are those of the
Grad-CAM galleries, which are timed apart.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import to_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.evaluation import figures
from embryo_dist.evaluation.conclude import conclude
from embryo_dist.evaluation.gradcam import grad_cam
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.saved import Card, Model
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.shards.task import Task

STORED = Preprocessing(size=224, channels=3)
CLASSES = ("nonviable", "viable")
VALIDATION = 250


def synthetic_task(count: int, random: np.random.Generator) -> Task:
    number = np.arange(VALIDATION + count)
    samples = pd.DataFrame({
        "embryo": number.astype(str),
        "patient": (number // 5).astype(str),
        "split": np.where(number < VALIDATION, "val", "test"),
        "viability": random.choice(CLASSES, len(number)),
        "clinic": random.choice(list("abcde"), len(number)),
        "age": random.integers(22, 45, len(number)).astype(str),
        "grade": random.choice(list("abcd"), len(number)),
    })  # fmt: skip
    shards = mock.Mock(
        location="synthetic",
        fingerprint="0" * 64,
        manifest=Manifest(synthetic=True, preprocessing=STORED, labels={}, shards=(), samples_sha256=""),
        samples=samples,
        read=lambda rows: random.integers(0, 256, (len(rows), 224, 224, 3), dtype=np.uint8),
        rejected=lambda: pd.DataFrame(columns=["embryo", "reason", "hpi"]),
    )
    return Task(shards, "viability", None, CLASSES)


def time_report(count: int, folder: Path) -> str:
    task = synthetic_task(count, np.random.default_rng(0))
    card = Card(backbone="resnet50", method="supcon", preprocessing=STORED, task=task.column, classes=CLASSES)
    model = Model(card, Encoder(card.backbone, STORED.channels, STORED.size))
    rows = {split: task.rows(split) for split in ("val", "test")}
    cue = model.classifier.weight.detach().diff(dim=0)
    features = {
        split: torch.randn(len(each), 2048) + 2 * torch.tensor(task.labels(each))[:, None] * cue
        for split, each in rows.items()
    }
    config = TrainConfig(data=str(folder), out=folder, subgroups=("clinic", "age"), against=("grade",))
    Run(folder).config_file.write_text(to_yaml(config))
    passes = []

    def timed_grad_cam(*arguments):
        start = time.perf_counter()
        maps = grad_cam(*arguments)
        passes.append(time.perf_counter() - start)
        return maps

    start = time.perf_counter()
    with mock.patch.object(figures, "grad_cam", timed_grad_cam), contextlib.redirect_stdout(io.StringIO()):
        conclude(Run(folder), model, task, rows, features, config)
    seconds, size = time.perf_counter() - start - sum(passes), Run(folder).report_file.stat().st_size / 1e6
    return f"{count} test embryos: {seconds:.1f} s, and {sum(passes):.1f} s of Grad-CAM passes; {size:.1f} MB"


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [450, 10_000]):
        with tempfile.TemporaryDirectory() as folder:
            print(time_report(count, Path(folder)))
