"""Validation. The loss changes with temperature, head and batch; a linear probe compares them all."""

from collections.abc import Callable
from statistics import fmean

import numpy as np
import pandas as pd
from torch import Tensor

from embryo_dist.data.task import Task
from embryo_dist.distributed.world import World
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.targets.scores import prefixes, to_table
from embryo_dist.targets.target import Target
from embryo_dist.training.readout import Examples, fit_readout
from embryo_dist.training.spec import Validation

SAMPLES = 1024
"""The most training samples that a probe is fitted on: it is paid for in every epoch."""


def validate(task: Task | None, features: Callable[[Indices], Tensor], world: World) -> Validation:
    if not task or not len(val := task.rows("val")):
        return Validation(None, {"val_auc": None, "val_accuracy": None})
    train = _sample(task)
    found = features(np.r_[train, val]).split([len(train), len(val)])
    examples = [
        Examples({"images": each.numpy()}, task.samples(rows))
        for each, rows in zip(found, (train, val), strict=True)
    ]
    # On one rank: ranks that rounded differently would stop at different epochs.
    return world.broadcast(_probe(task, *examples) if world.is_main else Validation(None, {}))


def cannot_steer(task: Task, target: Target) -> str | None:
    """Why validation has too few labels of `target` to choose an epoch by, if so."""
    val = task.samples(task.rows("val"))
    return target.too_few(val[~np.isnan(target.labels(val))])


def _probe(task: Task, train: Examples, val: Examples) -> Validation:
    """The score is the mean of the targets' first metrics. Covariates have no part in it."""
    each = [fit_readout(target, "images", train).scores(val) for target in task.targets]
    metrics: dict[str, float | None] = {}
    firsts, steady = [], []
    for scores, prefix in zip(each, prefixes(task.targets), strict=True):
        found = scores.labelled().metrics()
        metrics |= {f"val_{prefix}{name}": found[name] for name in list(found)[: 1 if prefix else 2]}
        if (first := found[scores.target.metric]) is not None:
            firsts.append(first)
            if not cannot_steer(task, scores.target):
                steady.append(first)
    if "val_auc" not in metrics:
        metrics["val_score"] = fmean(steady or firsts) if firsts else None
    return Validation(fmean(steady) if steady else None, metrics, to_table(each, "val"))


def _sample(task: Task) -> Indices:
    """The same training rows in every epoch and trial, taken from each level of each target in turn."""
    rows = np.random.default_rng(0).permutation(task.rows("train"))
    turns = []
    for levels in (target.levels(task.samples(rows)) for target in task.targets):
        turn = pd.Series(levels.indices).groupby(levels.indices).cumcount()
        turns.append(turn.where(levels.indices < len(levels.affinity), np.inf))
    return np.sort(rows[np.min(turns, 0).argsort(kind="stable")[:SAMPLES]])
