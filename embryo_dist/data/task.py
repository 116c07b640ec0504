"""One question asked of the shards: a label column at one time, with its classes in order."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.splitting import assign_folds, link_patients
from embryo_dist.targets.grades import best_class


@dataclass(frozen=True, eq=False)
class Task:
    shards: Shards
    column: str
    hpi: float | None
    classes: tuple[str, ...]
    """The positive class is the last."""

    def rows(self, split: str) -> NDArray[np.int64]:
        """The rows of `shards.samples` in `split`, or in `all` three, that have this time and a label."""
        samples = self.shards.samples
        wanted = samples["split"].isin(SPLITS if split == "all" else [split]) & (samples[self.column] != "")
        return np.flatnonzero(wanted if self.hpi is None else wanted & (samples["hpi"] == self.hpi))

    def labels(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each row's index into `classes`."""
        names = self.shards.samples[self.column].iloc[rows]
        if unknown := set(names) - set(self.classes):
            raise UserError(
                f"Column {self.column} has the class {min(unknown)}, which is not among the training "
                f"classes ({', '.join(self.classes)}): map it to one of them when building the shards."
            )
        return names.map({name: index for index, name in enumerate(self.classes)}).to_numpy(np.int64)


def choose_task(shards: Shards, column: str | None, hpi: float | None, positive: str | None) -> Task:
    """The task that a user's words mean; what they leave open is taken from the shards."""
    column = choose_column(shards, column)
    unordered = Task(shards, column, choose_time(shards, hpi), ())
    names = sorted(set(shards.samples[column].iloc[unordered.rows("train")]))
    if len(names) < 2:
        found = f"only the class {names[0]}" if names else "no label"
        raise UserError(
            f"Task {column} has {found} in the training split, and needs two classes or more: "
            "label more embryos or choose another --task."
        )
    positive = _choose_positive(names, column, positive)
    return Task(shards, column, unordered.hpi, (*(name for name in names if name != positive), positive))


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


def _choose_positive(names: list[str], column: str, positive: str | None) -> str:
    if positive is not None:
        spelt = {name.casefold(): name for name in names}
        if positive.casefold() not in spelt:
            raise UserError(f"--positive {positive} is not a class of this task: {nearest(positive, names)}")
        return spelt[positive.casefold()]
    if (best := best_class(names, column)) is None:
        raise UserError(
            f"The classes of {column} do not show which is the good one, whose probability is the score: "
            f"give it with --positive, and {nearest('', names)}"
        )
    return best


def refolded(task: Task, folds: int, fold: int) -> Task:
    """The task with one of `folds` groups of patients as validation. Test stays as it is.

    The groups are the same for every task and time, so no run validates on whom its `--init` trained on.
    """
    samples, rows = task.shards.samples, np.r_[task.rows("train"), task.rows("val")]
    groups, rest = link_patients(samples), samples["split"] != "test"
    fewest = groups.iloc[rows].groupby(task.labels(rows)).nunique().min()
    if fewest < folds:
        raise UserError(
            f"One class of {task.column} has only {fewest} patients, too few for --folds {folds}."
        )
    dealt = assign_folds(samples[rest], groups[rest], list(task.shards.manifest.labels), folds)
    split = samples["split"].copy()
    split[rest] = np.where(dealt == fold, "val", "train")
    return replace(task, shards=replace(task.shards, samples=samples.assign(split=split)))
