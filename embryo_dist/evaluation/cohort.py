"""Who is in each split, and who is left out."""

from typing import Any

import pandas as pd

from embryo_dist.data.folds import BLIND, OUTSIDE
from embryo_dist.data.task import Task
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.targets.columns import read_column
from embryo_dist.targets.target import Target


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
