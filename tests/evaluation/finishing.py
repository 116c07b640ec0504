"""Finished runs made in a moment: a random encoder under a fitted classifier."""

import json

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

from embryo_dist.config.schema import to_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.data.task import choose_task
from embryo_dist.distributed.world import World
from embryo_dist.evaluation.seen import patient_list, record_of, with_hashes
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import features
from embryo_dist.models.saved import Card, Model
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import write_table
from embryo_dist.training.finalize import finalize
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


def fit_classifier(model, found, labels):
    centre, spread = found.mean(0), (found - found.mean(0)).std()
    fit = LogisticRegression(C=0.02, class_weight="balanced", max_iter=1000)
    fit.fit(((found - centre) / spread).numpy(), labels)
    weight = torch.tensor(fit.coef_).float() / spread
    bias = torch.tensor(fit.intercept_).float() - weight @ centre
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    model.classifier.load_state_dict({"weight": weight, "bias": bias})


def finish(data, out, *, backbone="cbr-tiny", ancestors=(), **options):
    config = TrainConfig(data=data, out=out, backbone=backbone, **options)
    shards = open_shards(data)
    task = choose_task(shards, config.task, config.hpi, config.positive)
    stored = shards.manifest.preprocessing
    torch.manual_seed(config.seed)
    card = Card(
        backbone=backbone,
        method="supcon",
        preprocessing=stored,
        task=task.column,
        hpi=task.hpi,
        classes=task.classes,
    )
    model = Model(card, Encoder(backbone, stored.channels, stored.size))
    rows = {split: task.rows(split) for split in ("train", "val", "test")}
    found = {split: features(model.encoder, shards.read, rows[split], CPU, symmetric=True) for split in rows}
    fit_classifier(model, found["train"], task.labels(rows["train"]))

    run = Run(out)
    inherited = pd.DataFrame({"patient": list(ancestors), "split": "train"})
    record = record_of(shards.samples.iloc[task.rows("all")], shards)
    write_table(pd.concat([patient_list(record), inherited]), run.patients_file)
    write_table(with_hashes(record, shards), run.images_file)
    run.config_file.write_text(to_yaml(config))
    run.fingerprint_file.write_text(shards.fingerprint)
    lines = [{"step": step, "epoch": step, "loss": 3 / step, "chance_loss": 3} for step in (1, 2, 3)]
    lines += [{"step": 3, "epoch": 3, "val_auc": None, "val_accuracy": 0.5}]
    run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    finalize(run, model, task, rows, found, config)
    return run
