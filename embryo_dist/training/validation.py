"""Validation. The loss changes with temperature, head and batch; a probe's AUC compares them all."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from embryo_dist.data.pixels import Rows, Store
from embryo_dist.data.task import Task
from embryo_dist.distributed.engine import Tensors, Weights
from embryo_dist.distributed.launch import Metrics
from embryo_dist.distributed.world import World
from embryo_dist.evaluation.calibration import enough_to_fit
from embryo_dist.evaluation.metrics import auc
from embryo_dist.evaluation.scores import Scores
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import features
from embryo_dist.training.classifier import fit_classifier
from embryo_dist.training.plan import Plan

SAMPLES = 1024
"""The most training samples that a probe is fitted on: it is paid for in every epoch."""


@dataclass(eq=False)
class Probe:
    encoder: Encoder
    """A plain copy, so that validating needs neither the engine nor its compiled shapes."""
    plan: Plan
    store: Store
    world: World
    bf16: bool
    scores: Scores | None = None
    """What it last made of the validation split."""

    def __call__(self, weights: Weights) -> tuple[float | None, Metrics]:
        for name, tensor in self.encoder.state_dict().items():
            tensor.copy_(weights[f"encoder.{name}"])
        return self.score()

    def score(self) -> tuple[float | None, Metrics]:
        task = self.plan.task
        if not task or not len(val := task.rows("val")):
            return None, {"val_auc": None, "val_accuracy": None}
        train, labels = _sample(task), task.labels(val)
        found = features(
            self.encoder, self.store.read, np.r_[train, val], self.world, symmetric=False, bf16=self.bf16
        )
        logits = torch.empty(0)
        if self.world.is_main:  # Ranks that rounded differently would stop at different epochs.
            logits = F.linear(found[len(train) :], **fit_classifier(found[: len(train)], task.labels(train)))
        probabilities = self.world.broadcast(logits).double().softmax(1).numpy()
        self.scores = Scores(self.plan.card, task.shards.samples.iloc[val], labels, probabilities)
        area = auc(labels, probabilities)
        figures = {"val_auc": area, "val_accuracy": float(np.mean(self.scores.calls == labels))}
        return area if enough_to_fit(labels, len(task.classes)) else None, figures


def _sample(task: Task) -> Rows:
    """The same training rows in every epoch and trial, taken from each class in turn."""
    rows = np.random.default_rng(0).permutation(task.rows("train"))
    turn = task.shards.samples.iloc[rows].groupby(task.column).cumcount().to_numpy()
    return np.sort(rows[turn.argsort(kind="stable")[:SAMPLES]])


def encoder_weights(weights: Tensors) -> Tensors:
    return {
        name.removeprefix("encoder."): tensor
        for name, tensor in weights.items()
        if name.startswith("encoder.")
    }
