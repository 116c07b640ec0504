"""results.json: every number of the report."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.folds import within_folds
from embryo_dist.evaluation.metrics import baseline, differences, estimates, measure
from embryo_dist.evaluation.ranking import NO_CHOICE, choice_draws, choices, ranking
from embryo_dist.evaluation.selection import Selection
from embryo_dist.evaluation.transfers import assess_transfers
from embryo_dist.files import write_text
from embryo_dist.formatting import cohort
from embryo_dist.models.saved import load_card
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.stats.bootstrap import (
    Estimate,
    Floats,
    estimate,
    mean_draws,
    resample,
    tabulate,
)
from embryo_dist.stats.concordance import concordance
from embryo_dist.tables import read_table
from embryo_dist.targets.columns import column, grades, groups
from embryo_dist.targets.scores import Scores, from_table
from embryo_dist.targets.target import Basis, Target
from embryo_dist.targets.transfer import Transfer
from embryo_dist.terminal import say


def joined(
    targets: Sequence[Target],
    blocks: Sequence[dict[str, Any]],
    selections: Sequence[Selection],
    notes: Sequence[str],
) -> dict[str, Any]:
    """What the metrics are of, with each target's block: under `tasks`, if there are several."""
    tasks = {
        target.name: {
            "kind": target.kind,
            "classes": list(target.classes),
            "positive": target.positive,
            **block,
        }
        for target, block in zip(targets, blocks, strict=True)
    }
    shards, first = selections[0].task.shards, targets[0].name
    return {
        "task": first if len(tasks) == 1 else list(tasks),
        "runs": [str(selection.source.owner) for selection in selections],
        "shards": shards.fingerprint,
        "group_by": shards.manifest.group_by,
        "synthetic": shards.manifest.synthetic,
        "split": selections[0].split,
        "where": list(selections[0].where),
        "notes": list(notes),
        **(tasks[first] if len(tasks) == 1 else {"tasks": tasks}),
    }


def assess(scored: Scores, everyone: pd.DataFrame, options: ReportOptions) -> dict[str, Any]:
    """All test metrics. `scored.samples` are rows of `everyone`, which settles how a column is read."""
    scores, target = scored.labelled(), scored.target
    subgroups = [groups(everyone, name) for name in options.subgroups]
    return {
        **measure(scores, overestimate=overestimate(scores)),
        "baseline": baseline(scores),
        "reliability": reliability(scores),
        "ranking": ranking(scores),
        "against": {
            wanted.partition("=")[0].lower(): against(scores, *grades(everyone, wanted))
            for wanted in options.against
        },
        "subgroups": {str(members.name): by_group(scores, members) for members in subgroups},
        "aggregate": aggregate(scores, options.aggregate) if options.aggregate else None,
        "ablations": ablations(scores) if scores.ablations else None,
        "transfers": assess_transfers(scored, target) if isinstance(target, Transfer) else None,
        "folds": by_group(scores, scores.samples["fold_"]) if "fold_" in scores.samples else None,
        "within_folds": within_folds(scores) if "fold_" in scores.samples else None,
    }


def by_group(scores: Scores, members: pd.Series) -> dict[str, Any]:
    members = members[scores.samples.index]
    return {
        group: measure(scores.take(rows))
        for group, rows in members.groupby(members, observed=True).indices.items()
    }


def ablations(scores: Scores) -> dict[str, Any]:
    """The AUC or concordance of the covariates alone, the images alone and both, and what each adds."""
    draws = _ranking_draws(scores, {**scores.ablations, "both": scores.score})
    basis = _ranking_basis(scores)
    gains = {
        "both_minus_covariates": ("both", "covariates"),
        "both_minus_images": ("both", "images"),
        "images_minus_covariates": ("images", "covariates"),
    }
    first, second = ({name: draws[pair[side]] for name, pair in gains.items()} for side in (0, 1))
    return {
        "scores": tabulate(estimates(draws, dict.fromkeys(draws, basis))),
        "differences": differences(first, second, dict.fromkeys(gains, basis)),
    }


def _ranking_draws(scores: Scores, rankings: Mapping[str, Floats]) -> dict[str, Floats]:
    observed = scores.observed
    return resample(
        scores.patients,
        lambda weights: {name: concordance(observed, each, weights) for name, each in rankings.items()},
    )


def _ranking_basis(scores: Scores) -> Basis:
    why = f"these {scores.noun}s all have one label" if len(scores) else f"there is no such {scores.noun}"
    return Basis(scores.count_rarer(), why, np.inf)


def overestimate(scores: Scores) -> Estimate:
    """Calibration in the large: the mean score minus the share of positives, or the mean label."""
    draws = mean_draws(scores.patients, scores.score - scores.observed)
    return estimate(draws, scores.count_patients(), "there are no labels")


def reliability(scores: Scores) -> list[dict[str, Any]]:
    """The mean score and the share of positives, or the mean label, in up to ten bins of equal size."""
    found = []
    for rows in np.array_split(np.argsort(scores.score), np.clip(len(scores) // 10, 2, 10)):
        if len(part := scores.take(rows)):
            draws = mean_draws(part.patients, part.observed)
            basis = Basis(part.count_patients(), "", len(part) if part.target.positive else None)
            share = estimates({"mean": draws}, {"mean": basis})["mean"]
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
        return _ranking_draws(graded, {"auc": score}) | choice_draws(choices(graded, score))

    ours, clinic = draws(graded.score), draws(theirs)
    if order is None:  # Grade 1 may be the best. Reading it backwards would hand the model a false win.
        order = "lower is better" if clinic["auc"][0] < 0.5 else "higher is better"
        clinic = draws(-theirs) if clinic["auc"][0] < 0.5 else clinic
    choosing = Basis(choices(graded, theirs)["patient"].nunique(), NO_CHOICE, np.inf)
    bases = {"auc": _ranking_basis(graded), "concordance": choosing, "top_positive": choosing}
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


def write_results(results: dict[str, Any], folder: Path) -> None:
    text = json.dumps(results, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(Run(folder).results_file, text + "\n")


def say_metrics(
    metrics: dict[str, Any], titles: Mapping[str, str], heading: str, manifest: Manifest, signed: bool = False
) -> None:
    """Print a block of results.json: the metrics of some samples, or the differences between two runs."""
    form = "{:+.3f}" if signed else "{:.3f}"
    whom = f": {cohort(metrics, manifest)}" if "patients" in metrics else ""
    say(f"{heading}{whom} ({'synthetic; ' * manifest.synthetic}95% intervals)")
    width = max(12, *map(len, titles.values()))
    for name, title in titles.items():
        value, interval = metrics[name], metrics["intervals"][name]
        beside = " to ".join(map(form.format, interval)) if interval else metrics["reasons"][name]
        say(f"  {title:{width}} {'    -' if value is None else form.format(value)}  ({beside})")


def read_scores(run: Run, split: str) -> list[Scores]:
    """A finished run's `val` or `test` scores, from its predictions.csv."""
    table = read_table(run.predictions_file)
    return from_table(load_card(run.model_file).targets, table[table["split"] == split])
