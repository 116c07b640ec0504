"""Who is in each split, and who is left out."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from embryo_dist.data.folds import BLIND, OUTSIDE
from embryo_dist.data.task import Task
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.targets.columns import MOST_UNBANDED, are_codes, are_ids, as_numbers, column, read_column
from embryo_dist.targets.target import Target

RARE = "(rare values)"


def folds_of(samples: pd.DataFrame) -> pd.Series:
    """Each sample's fold. Folds of one patient each are numbered, as their names may be ids."""
    folds = samples["fold_"]
    alone = are_ids(samples, folds.astype(str), None)
    return folds.cat.rename_categories([*map(str, range(len(folds.cat.categories)))]) if alone else folds


def describe(
    task: Task, splits: Sequence[str], tested: pd.DataFrame, subgroups: Sequence[str]
) -> dict[str, Any]:
    """The table of the cohort: for each split or fold, its size and a summary of each column that is used."""
    parts = {name: task.samples(task.rows(name)) for name in splits}
    if "fold_" in tested:
        parts |= {f"fold {name}": rows for name, rows in tested.groupby(folds_of(tested), observed=True)}
    everyone = task.shards.samples.loc[pd.concat(parts.values()).index.unique()]
    columns = {target.name: _of_target(target, everyone[target.name]) for target in task.targets}
    for each in task.covariates:
        cells = everyone[each.name]
        if each.categories:  # The model's file names no rarer category, and nor does this.
            cells = cells.where(cells.isin(["", *each.categories]), RARE)
        columns[each.name] = _categories(cells) if each.categories else _typed(everyone, cells)
    for name in subgroups:
        cells = column(everyone, name)
        columns.setdefault(str(cells.name), _typed(everyone, cells))
    return {
        name: {
            "patients": rows["patient"].nunique(),
            "embryos": len(rows),
            "columns": {title: _summary(values[rows.index]) for title, values in columns.items()},
        }
        for name, rows in parts.items()
    }


def _of_target(target: Target, cells: pd.Series) -> pd.Series:
    if not target.classes:
        return pd.Series(target.labels(cells.to_frame()), cells.index)
    kinds = list(target.tally(cells))  # After its classes, a transfer has the outcomes that are shared.
    return pd.Series(pd.Categorical(cells.where(cells.isin(kinds), kinds[-1]), kinds), cells.index).mask(
        cells == ""
    )


def _typed(samples: pd.DataFrame, cells: pd.Series) -> pd.Series:
    """A measurement as numbers, ids as text, and anything else as categories. A blank is missing."""
    numbers = as_numbers(cells)
    if are_ids(samples, cells, numbers):
        return cells.mask(cells == "")
    if numbers is not None and numbers.nunique() > MOST_UNBANDED and not are_codes(cells):
        return numbers
    return _categories(cells if numbers is None else cells[numbers.sort_values().index], sort=numbers is None)


def _categories(cells: pd.Series, sort: bool = True) -> pd.Series:
    names = [name for name in cells.unique() if name]
    return cells.mask(cells == "").astype(pd.CategoricalDtype(sorted(names) if sort else names))


def _summary(values: pd.Series) -> dict[str, Any]:
    found: dict[str, Any] = {"missing": int(values.isna().sum())}
    if isinstance(values.dtype, pd.CategoricalDtype):
        return found | {"counts": values.value_counts(sort=False).to_dict()}
    if values.dtype != float:
        return found | {"distinct": values.nunique()}
    return found | {"quartiles": values.quantile([0.25, 0.5, 0.75]).tolist() if values.count() else None}


def sizes(task: Task, target: Target, split: str) -> dict[str, dict[str, Any]]:
    """The patients and the labels of each split, or of the one `split` that stands for them all."""
    found = {}
    for name in SPLITS if split == "test" else (split,):
        samples = task.samples(task.rows(name))
        samples = samples[samples[target.name] != ""]
        found[name] = {"patients": samples["patient"].nunique(), "counts": target.tally(samples[target.name])}
    return found


def left_out(task: Task, target: Target, split: str) -> dict[str, Any]:
    """Who has no label, was already seen, lies outside --where, is kept blind, or was rejected."""
    samples, rejected = task.shards.samples, task.shards.rejected()
    if task.hpi is not None:
        samples = samples[samples["hpi"] == task.hpi]
        times = pd.to_numeric(rejected["hpi"])
        rejected = rejected[times.isna() | (times == task.hpi)]
    rejected = rejected.drop_duplicates("embryo")
    known = {target.name, target.gardner} & set(rejected)
    lost = target.tally(read_column(rejected, target.name, target.gardner) if known else pd.Series(dtype=str))
    cells, splits = samples[target.name], samples["split"]
    return {
        "unlabelled": {
            name: int(((splits == name) & (cells == "")).sum())
            for name in (SPLITS if split in ("test", "all") else (split,))
        },
        "kept": target.tally(cells),
        "seen": target.tally(cells[splits == SEEN]),
        **{name: target.tally(cells[splits == name]) for name in (OUTSIDE, BLIND) if (splits == name).any()},
        "rejected": lost,
        "rejected_unlabelled": len(rejected) - sum(lost.values()),
    }
