"""results.json: every number of the report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.data.task import Task
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.evaluation.columns import column, grades, groups
from embryo_dist.evaluation.metrics import baseline, differences, estimates, measure
from embryo_dist.evaluation.ranking import NO_CHOICE, choice_draws, choices, ranking
from embryo_dist.files import write_text
from embryo_dist.formatting import cohort
from embryo_dist.models.saved import load_card
from embryo_dist.runs import ModelSource, Run
from embryo_dist.shards.manifest import SPLITS, Manifest
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import (
    Estimate,
    Floats,
    estimate,
    estimate_share,
    mean_draws,
    resample,
    tabulate,
)
from embryo_dist.stats.concordance import weighted_auc
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import Scores, from_table
from embryo_dist.targets.target import Basis, Target
from embryo_dist.terminal import say


def subject(
    sources: Sequence[ModelSource], target: Target, shards: Shards, split: str, notes: Sequence[str]
) -> dict[str, Any]:
    """What the metrics are of."""
    return {
        "task": target.name,
        "classes": list(target.classes),
        "positive": target.classes[-1],
        "runs": [str(source.path) for source in sources],
        "shards": shards.fingerprint,
        "group_by": shards.manifest.group_by,
        "synthetic": shards.manifest.synthetic,
        "split": split,
        "notes": list(notes),
    }


def assess(scores: Scores, everyone: pd.DataFrame, options: ReportOptions) -> dict[str, Any]:
    """All test metrics. `scores.samples` are rows of `everyone`, which settles how a column is read."""
    subgroups = {}
    for name in options.subgroups:
        members = groups(everyone, name)[scores.samples.index]
        subgroups[str(members.name)] = {
            group: measure(scores.take(rows))
            for group, rows in members.groupby(members, observed=True).indices.items()
        }
    return {
        **measure(scores, overestimate=overestimate(scores)),
        "baseline": baseline(scores),
        "reliability": reliability(scores),
        "ranking": ranking(scores),
        "against": {
            wanted.partition("=")[0].lower(): against(scores, *grades(everyone, wanted))
            for wanted in options.against
        },
        "subgroups": subgroups,
        "aggregate": aggregate(scores, options.aggregate) if options.aggregate else None,
    }


def overestimate(scores: Scores) -> Estimate:
    """Calibration in the large: the mean score minus the share of positives."""
    draws = mean_draws(scores.patients, scores.score - scores.observed)
    return estimate(draws, scores.count_patients(), "there are no labels")


def reliability(scores: Scores) -> list[dict[str, Any]]:
    """The mean score and the share of positives, in up to ten bins of equal size."""
    found = []
    for rows in np.array_split(np.argsort(scores.score), np.clip(len(scores) // 10, 2, 10)):
        if len(part := scores.take(rows)):
            draws = mean_draws(part.patients, part.observed)
            share = estimate_share(draws, part.count_patients(), "", len(part))
            found.append({
                "score": part.score.mean().item(),
                "observed": share.value,
                "interval": share.interval and list(share.interval),
                "embryos": len(part),
            })  # fmt: skip
    return found


def against(scores: Scores, grade: pd.Series, order: str | None) -> dict[str, Any]:
    """The model beside a clinic's `grade`, on the embryos that have one."""
    everyone = grade[scores.samples.index].to_numpy(float)
    graded, theirs = scores.take(~np.isnan(everyone)), everyone[~np.isnan(everyone)]

    positive = graded.observed == 1

    def draws(score: Floats) -> dict[str, Floats]:
        overall = resample(graded.patients, lambda w: {"auc": weighted_auc(positive, score, w)})
        return overall | choice_draws(choices(graded, score))

    ours, clinic = draws(graded.score), draws(theirs)
    if order is None:  # Grade 1 may be the best. Reading it backwards would hand the model a false win.
        order = "lower is better" if clinic["auc"][0] < 0.5 else "higher is better"
        clinic = draws(-theirs) if clinic["auc"][0] < 0.5 else clinic
    choosing = Basis(choices(graded, theirs)["patient"].nunique(), NO_CHOICE, np.inf)
    rarer = min(graded.count_patients(side) for side in (positive, ~positive))
    why = (
        f"the graded {scores.noun}s are all of one class"
        if len(graded)
        else f"no {scores.noun} has this grade"
    )
    bases = {"auc": Basis(rarer, why, np.inf), "concordance": choosing, "top_positive": choosing}
    return {
        "embryos": len(graded),
        "order": order,
        "model": tabulate(estimates(ours, bases)),
        "column": tabulate(estimates(clinic, bases)),
        "difference": differences(ours, clinic, bases),
    }


def aggregate(scores: Scores, name: str) -> dict[str, Any]:
    """The metrics for whole slides, each with its tiles' mean probabilities and their commonest label."""
    parts = scores.take((column(scores.samples, name) != "").to_numpy())
    whole = column(parts.samples, name).to_numpy()
    votes = (
        pd.DataFrame({"whole": whole, "label": parts.labels})
        .reset_index()
        .groupby(["whole", "label"])["index"]
    )
    commonest = votes.first()[votes.size().groupby("whole").idxmax()].to_numpy(int)
    outputs = pd.DataFrame(parts.outputs).groupby(whole).mean().to_numpy()
    wholes = Scores.of(scores.target, parts.samples.iloc[commonest], outputs)
    return {
        **measure(wholes),
        "baseline": baseline(wholes),
        "by": name.lower(),
        "mixed": int((votes.size().groupby("whole").size() > 1).sum()),
        "left_out": len(scores) - len(parts),
    }


def sizes(task: Task, split: str) -> dict[str, dict[str, Any]]:
    """The patients and the labels of each split, or of them all together if all are tested."""
    found = {}
    for name in ("all",) if split == "all" else SPLITS:
        samples = task.shards.samples.iloc[task.rows(name)]
        counts = {label: int((samples[task.target.name] == label).sum()) for label in task.target.classes}
        found[name] = {"patients": samples["patient"].nunique(), "counts": counts}
    return found


def left_out(task: Task) -> dict[str, Any]:
    """Who is in the shards without this task's label, whom a model has seen, and whom the build rejected."""
    samples, rejected = task.shards.samples, task.shards.rejected()
    if task.hpi is not None:
        samples = samples[samples["hpi"] == task.hpi]
        times = pd.to_numeric(rejected["hpi"])
        rejected = rejected[times.isna() | (times == task.hpi)]
    labels = rejected.drop_duplicates("embryo").reindex(columns=[task.target.name], fill_value="")[
        task.target.name
    ]
    unlabelled = samples["split"][samples[task.target.name] == ""]
    seen = samples[task.target.name][samples["split"] == SEEN]
    return {
        "unlabelled": {split: int((unlabelled == split).sum()) for split in SPLITS},
        "kept": {name: int((samples[task.target.name] == name).sum()) for name in task.target.classes},
        "seen": {name: int((seen == name).sum()) for name in task.target.classes},
        "rejected": {name: int((labels == name).sum()) for name in task.target.classes},
        "rejected_unlabelled": int((~labels.isin(task.target.classes)).sum()),
    }


def write_results(results: dict[str, Any], folder: Path) -> None:
    text = json.dumps(results, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(Run(folder).results_file, text + "\n")


def say_metrics(metrics: dict[str, Any], target: Target, heading: str, manifest: Manifest) -> None:
    """Print a block of results.json: the metrics of some samples, or the differences between two runs."""
    form = "{:.3f}" if "patients" in metrics else "{:+.3f}"
    whom = f": {cohort(metrics, manifest)}" if "patients" in metrics else ""
    say(f"{heading}{whom} ({'synthetic; ' * manifest.synthetic}95% intervals)")
    for name, title in target.titles.items():
        value, interval = metrics[name], metrics["intervals"][name]
        beside = " to ".join(map(form.format, interval)) if interval else metrics["reasons"][name]
        say(f"  {title:12} {'    -' if value is None else form.format(value)}  ({beside})")


def read_scores(run: Run, split: str) -> list[Scores]:
    """A finished run's `val` or `test` scores, from its predictions.csv."""
    table = read_table(run.predictions_file)
    return from_table(load_card(run.model_file).targets, table[table["split"] == split])
