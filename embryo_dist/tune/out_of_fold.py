"""The report of a cross-validation: what each fold's model predicts of the patients that it never saw."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from embryo_dist.config.tune import CrossvalConfig
from embryo_dist.data.folds import BLIND, OUTSIDE, fold_names
from embryo_dist.data.task import Task
from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.evaluation.selection import Selection
from embryo_dist.inference.ensemble import mean_targets, open_models
from embryo_dist.models.encoder import Encoder
from embryo_dist.reports.inputs import OUT_OF_FOLD, ReportInputs
from embryo_dist.reports.report import PageNotDrawn, write_report
from embryo_dist.runs import Run, find_models
from embryo_dist.shards.reading import open_shards
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import from_table
from embryo_dist.terminal import say
from embryo_dist.training.plan import Plan


def report_out_of_fold(
    config: CrossvalConfig,
    plans: list[Plan],
    frozen: tuple[Encoder, Callable[[Indices], Tensor]] | None = None,
) -> None:
    """`frozen` is the one encoder of the finished folds, and its features of any rows."""
    sources, names = find_models(config.out), fold_names(open_shards(config.data).samples, config)
    folds = dict(zip(names, plans, strict=True))
    table = pd.concat(_held_out(job).assign(fold_=name) for name, job in folds.items()).sort_index()
    rows = table.index.to_numpy()
    assert plans[0].task
    task = _pooled(plans[0].task, rows)
    samples = task.samples(rows).assign(fold_=pd.Categorical(table["fold_"], names))

    models = open_models(sources, alone().device, [frozen[0]] if frozen else [])
    targets = mean_targets([model.card for model in models])
    outliers = [Run(job.config.out).results()["outliers"] for job in plans]
    notes = dict.fromkeys(
        note if all(note in other.notes for other in plans) else f"Fold {name}: {note}"
        for name, job in folds.items()
        for note in job.notes
    )
    inputs = ReportInputs(
        [Selection(source, task, OUT_OF_FOLD, tuple(notes)) for source in sources],
        models,
        [replace(scores, samples=samples) for scores in from_table(targets, table)],
        None,
        frozen[1](rows) if frozen else None,
        sum(each["embryos"] for each in outliers) if all(outliers) else None,
    )
    try:
        write_report(inputs, config, config.out)
    except PageNotDrawn as error:
        say(str(error))


def _held_out(job: Plan) -> pd.DataFrame:
    """A fold's predictions of its test split, indexed by their rows in the shards."""
    assert job.task
    embryos = job.task.samples(job.task.rows("test"))["embryo"]
    table = read_table(Run(job.config.out).predictions_file).query("split == 'test'")
    return table.set_index("embryo", drop=False).loc[embryos].set_axis(embryos.index)


def _pooled(task: Task, scored: Indices) -> Task:
    """A fold's task with all folds as one split. Whoever has a label and no score was seen by --init."""
    samples = task.shards.samples
    unlabelled = (samples[[target.name for target in task.targets]] == "").all(axis=1)
    pooled = np.where(samples.index.isin(scored) | unlabelled, OUT_OF_FOLD, SEEN)
    return task.with_split(samples["split"].where(samples["split"].isin([OUTSIDE, BLIND]), pooled))
