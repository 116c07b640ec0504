"""results.json: every number of the report."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.data.task import Task
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.evaluation.bootstrap import (
    Estimate,
    estimate,
    estimate_share,
    mean_draws,
    resample,
    tabulate,
)
from embryo_dist.evaluation.columns import column, grades, groups
from embryo_dist.evaluation.metrics import TITLES, baseline, measure, weighted_auc
from embryo_dist.evaluation.ranking import NO_CHOICE, choice_draws, choices, ranking
from embryo_dist.evaluation.scores import Floats, Scores
from embryo_dist.files import write_text
from embryo_dist.formatting import cohort, sample_noun
from embryo_dist.models.saved import Card
from embryo_dist.runs import ModelSource, Run
from embryo_dist.shards.manifest import SPLITS, Manifest
from embryo_dist.shards.reading import Shards
from embryo_dist.terminal import say


def subject(
    sources: Sequence[ModelSource], card: Card, shards: Shards, split: str, notes: Sequence[str]
) -> dict[str, Any]:
    """What the figures are of."""
    return {
        "task": card.task,
        "classes": list(card.classes),
        "positive": card.classes[-1],
        "runs": [str(source.path) for source in sources],
        "shards": shards.fingerprint,
        "group_by": shards.manifest.group_by,
        "synthetic": shards.manifest.synthetic,
        "split": split,
        "notes": list(notes),
    }


def assess(scores: Scores, everyone: pd.DataFrame, options: ReportOptions) -> dict[str, Any]:
    """All test figures. `scores.samples` are rows of `everyone`, which settles how a column is read."""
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
    draws = mean_draws(scores.patients, scores.score - scores.positive)
    return estimate(draws, len(set(scores.patients)), "there are no labels")


def reliability(scores: Scores) -> list[dict[str, Any]]:
    """The mean score and the share of positives, in up to ten bins of equal size."""
    found = []
    for rows in np.array_split(np.argsort(scores.score), np.clip(len(scores) // 10, 2, 10)):
        if len(part := scores.take(rows)):
            draws = mean_draws(part.patients, part.positive)
            share = estimate_share(draws, len(set(part.patients)), "", len(part))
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

    def draws(score: Floats) -> dict[str, Floats]:
        overall = resample(graded.patients, lambda w: {"auc": weighted_auc(graded.positive, score, w)})
        return overall | choice_draws(choices(graded, score))

    ours, clinic = draws(graded.score), draws(theirs)
    if order is None:  # Grade 1 may be the best. Reading it backwards would hand the model a false win.
        order = "lower is better" if clinic["auc"][0] < 0.5 else "higher is better"
        clinic = draws(-theirs) if clinic["auc"][0] < 0.5 else clinic
    choosing = choices(graded, theirs)["patient"].nunique(), NO_CHOICE
    rarer = min(len(set(graded.patients[side])) for side in (graded.positive, ~graded.positive))
    noun = sample_noun(scores.card.preprocessing)
    why = f"the graded {noun}s are all of one class" if len(graded) else f"no {noun} has this grade"
    grounds = {"auc": (rarer, why), "concordance": choosing, "top_positive": choosing}
    return {
        "embryos": len(graded),
        "order": order,
        "model": tabulate({name: estimate_share(ours[name], *grounds[name]) for name in grounds}),
        "column": tabulate({name: estimate_share(clinic[name], *grounds[name]) for name in grounds}),
        "difference": tabulate({
            name: estimate(ours[name] - clinic[name], *grounds[name]) for name in grounds
        }),
    }  # fmt: skip


def aggregate(scores: Scores, name: str) -> dict[str, Any]:
    """The figures for whole slides, each with its tiles' mean probabilities and their commonest label."""
    parts = scores.take((column(scores.samples, name) != "").to_numpy())
    _, first, whole = np.unique(
        column(parts.samples, name).to_numpy(), return_index=True, return_inverse=True
    )
    votes, sums = np.zeros((2, len(first), len(scores.card.classes)))
    np.add.at(votes, (whole, parts.labels), 1)
    np.add.at(sums, whole, parts.probabilities)
    wholes = replace(
        parts.take(first), labels=votes.argmax(1), probabilities=sums / votes.sum(1, keepdims=True)
    )
    return {
        **measure(wholes),
        "baseline": baseline(wholes),
        "by": name.lower(),
        "mixed": int(((votes > 0).sum(1) > 1).sum()),
        "left_out": len(scores) - len(parts),
    }


def sizes(task: Task, split: str) -> dict[str, dict[str, Any]]:
    """The patients and the labels of each split, or of them all together if all are tested."""
    found = {}
    for name in ("all",) if split == "all" else SPLITS:
        samples = task.shards.samples.iloc[task.rows(name)]
        counts = {label: int((samples[task.column] == label).sum()) for label in task.classes}
        found[name] = {"patients": samples["patient"].nunique(), "counts": counts}
    return found


def left_out(task: Task) -> dict[str, Any]:
    """Who is in the shards without this task's label, whom a model has seen, and whom the build rejected."""
    samples, rejected = task.shards.samples, task.shards.rejected()
    if task.hpi is not None:
        samples = samples[samples["hpi"] == task.hpi]
        times = pd.to_numeric(rejected["hpi"])
        rejected = rejected[times.isna() | (times == task.hpi)]
    labels = rejected.drop_duplicates("embryo").reindex(columns=[task.column], fill_value="")[task.column]
    unlabelled = samples["split"][samples[task.column] == ""]
    seen = samples[task.column][samples["split"] == SEEN]
    return {
        "unlabelled": {split: int((unlabelled == split).sum()) for split in SPLITS},
        "kept": {name: int((samples[task.column] == name).sum()) for name in task.classes},
        "seen": {name: int((seen == name).sum()) for name in task.classes},
        "rejected": {name: int((labels == name).sum()) for name in task.classes},
        "rejected_unlabelled": int((~labels.isin(task.classes)).sum()),
    }


def write_results(results: dict[str, Any], folder: Path) -> None:
    text = json.dumps(results, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(Run(folder).results_file, text + "\n")


def say_figures(figures: dict[str, Any], heading: str, manifest: Manifest) -> None:
    """Print a block of results.json: the metrics of some samples, or the differences between two runs."""
    form = "{:.3f}" if "patients" in figures else "{:+.3f}"
    whom = f": {cohort(figures, manifest)}" if "patients" in figures else ""
    say(f"{heading}{whom} ({'synthetic; ' * manifest.synthetic}95% intervals)")
    for name, title in TITLES.items():
        value, interval = figures[name], figures["intervals"][name]
        beside = " to ".join(map(form.format, interval)) if interval else figures["reasons"][name]
        say(f"  {title:12} {'    -' if value is None else form.format(value)}  ({beside})")
