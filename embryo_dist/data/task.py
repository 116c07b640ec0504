"""One question asked of the shards: a target at one time."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.splitting import assign_folds, link_patients
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.targets.choosing import choose_target
from embryo_dist.targets.target import Target


@dataclass(frozen=True, eq=False)
class Task:
    shards: Shards
    target: Target
    hpi: float | None

    def rows(self, split: str) -> Indices:
        """The rows of `shards.samples` in `split`, or in `all` three, that have this time and a label."""
        samples = self.shards.samples
        wanted = samples["split"].isin(SPLITS if split == "all" else [split]) & (
            samples[self.target.name] != ""
        )
        return np.flatnonzero(wanted if self.hpi is None else wanted & (samples["hpi"] == self.hpi))

    def samples(self, rows: Indices) -> pd.DataFrame:
        return self.shards.samples.iloc[rows]

    def labels(self, rows: Indices) -> Indices:
        return self.target.labels(self.samples(rows)).astype(np.int64)


def choose_task(shards: Shards, column: str | None, hpi: float | None, positive: str | None) -> Task:
    """The task that a user's words mean; what they leave open is taken from the shards."""
    column, hpi, samples = choose_column(shards, column), choose_time(shards, hpi), shards.samples
    train = samples[(samples["split"] == "train") & (hpi is None or samples["hpi"] == hpi)]
    return Task(shards, choose_target(train, column, positive), hpi)


def choose_time(shards: Shards, hpi: float | None) -> float | None:
    """`hpi` if the shards have it; by default their latest time."""
    times = shards.manifest.preprocessing.hpi
    if hpi is None:
        return max(times, default=None)
    if hpi not in times:
        held = f"frames at {', '.join(f'{time:g}' for time in times)} hpi" if times else "no times"
        raise UserError(f"These shards hold {held}, so --hpi cannot be {hpi:g}.")
    return hpi


def choose_column(shards: Shards, column: str | None) -> str:
    columns = list(shards.manifest.labels)
    if not columns:
        raise UserError("These shards have no labels: build them with --labels, or use --method simclr.")
    if column is None:
        if len(columns) > 1 and "viability" not in columns:
            raise UserError(f"Say which column to learn with --task: choose from {', '.join(columns)}.")
        return columns[0] if len(columns) == 1 else "viability"
    if column.lower() not in columns:
        raise UserError(f"These shards have no column {column}: {nearest(column, columns)}")
    return column.lower()


def refolded(task: Task, folds: int, fold: int) -> Task:
    """The task with one of `folds` groups of patients as validation. Test stays as it is.

    The groups are the same for every task and time, so no run validates on whom its `--init` trained on.
    """
    samples, rows = task.shards.samples, np.r_[task.rows("train"), task.rows("val")]
    groups, rest = link_patients(samples), samples["split"] != "test"
    fewest = groups.iloc[rows].groupby(task.labels(rows)).nunique().min()
    if fewest < folds:
        raise UserError(
            f"One class of {task.target.name} has only {fewest} patients, too few for --folds {folds}."
        )
    dealt = assign_folds(samples[rest], groups[rest], list(task.shards.manifest.labels), folds)
    split = samples["split"].copy()
    split[rest] = np.where(dealt == fold, "val", "train")
    return replace(task, shards=replace(task.shards, samples=samples.assign(split=split)))
