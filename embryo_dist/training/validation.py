"""Validation. The loss changes with temperature, head and batch; a linear probe compares them all."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from embryo_dist.data.task import Task
from embryo_dist.distributed.world import World
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.targets.scores import to_table
from embryo_dist.training.readout import fit_readout
from embryo_dist.training.spec import Validation

SAMPLES = 1024
"""The most training samples that a probe is fitted on: it is paid for in every epoch."""


def validate(task: Task | None, features: Callable[[Indices], Tensor], world: World) -> Validation:
    if not task or not len(val := task.rows("val")):
        return Validation(None, {"val_auc": None, "val_accuracy": None})
    train = _sample(task)
    found = features(np.r_[train, val]).split([len(train), len(val)])
    # On one rank: ranks that rounded differently would stop at different epochs.
    return world.broadcast(_probe(task, train, val, *found) if world.is_main else Validation(None, {}))


def _probe(task: Task, train: Indices, val: Indices, of_train: Tensor, of_val: Tensor) -> Validation:
    readout = fit_readout(task.target, of_train, task.samples(train))
    scores = readout.scores(of_val, task.samples(val))
    found = scores.metrics()
    metrics = {"val_auc": found["auc"], "val_accuracy": found["accuracy"]}
    score = None if task.target.too_few(scores.samples) else found[task.target.metric]
    return Validation(score, metrics, to_table([scores], "val"))


def _sample(task: Task) -> Indices:
    """The same training rows in every epoch and trial, taken from each class in turn."""
    rows = np.random.default_rng(0).permutation(task.rows("train"))
    turn = task.samples(rows).groupby(task.target.name).cumcount().to_numpy()
    return np.sort(rows[turn.argsort(kind="stable")[:SAMPLES]])
