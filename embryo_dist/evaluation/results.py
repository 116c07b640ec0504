"""results.json: every number of the report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.calibration import calibration, reliability
from embryo_dist.evaluation.cohort import folds_of
from embryo_dist.evaluation.comparisons import ablations, against
from embryo_dist.evaluation.decisions import average_precision, decision_curve
from embryo_dist.evaluation.folds import within_folds
from embryo_dist.evaluation.metrics import baseline, difference, measure
from embryo_dist.evaluation.ranking import ranking
from embryo_dist.evaluation.raters import Ratings, rater_agreement
from embryo_dist.evaluation.selection import Selection
from embryo_dist.evaluation.transfers import assess_transfers, without_discarded
from embryo_dist.files import write_text
from embryo_dist.models.saved import load_card
from embryo_dist.runs import Run
from embryo_dist.tables import read_table
from embryo_dist.targets.columns import column, grades, groups
from embryo_dist.targets.scores import Scores, from_table
from embryo_dist.targets.target import Target
from embryo_dist.targets.transfer import Transfer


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


def assess(
    scored: Scores, everyone: pd.DataFrame, options: ReportOptions, ratings: Ratings | None = None
) -> dict[str, Any]:
    """All test metrics. `scored.samples` are rows of `everyone`, which settles how a column is read."""
    found, transfers = _assess_embryos(scored, everyone, options, ratings), None
    if isinstance(scored.target, Transfer):
        transfers = assess_transfers(scored, scored.target)
        if transfers["discarded"]["embryos"]:
            transfers["transferred"] = _assess_embryos(without_discarded(scored), everyone, options, ratings)
    return found | {"transfers": transfers}


def leading(test: dict[str, Any]) -> dict[str, Any]:
    """The part of `assess` that a report leads with: the transferred embryos, if others were discarded."""
    transfers = test.get("transfers")
    return transfers["transferred"] if transfers and transfers["discarded"]["embryos"] else test


def _assess_embryos(
    scored: Scores, everyone: pd.DataFrame, options: ReportOptions, ratings: Ratings | None
) -> dict[str, Any]:
    scores, positive = scored.labelled(), scored.target.positive
    subgroups = [groups(everyone, name) for name in options.subgroups]
    more = calibration(scores) | ({"average_precision": average_precision(scores)} if positive else {})
    return {
        **measure(scores, **more),
        "baseline": baseline(scores),
        "reliability": reliability(scores),
        "decision_curve": decision_curve(scores) if positive else None,
        "ranking": ranking(scores),
        "against": {
            wanted.partition("=")[0].lower(): against(scores, *grades(everyone, wanted))
            for wanted in options.against
        },
        "raters": ratings and rater_agreement(scored, ratings),
        "subgroups": {str(members.name): by_group(scores, members) for members in subgroups},
        "aggregate": aggregate(scores, options.aggregate) if options.aggregate else None,
        "ablations": ablations(scores) if scores.ablations else None,
        "folds": by_group(scores, folds_of(scored.samples)) if "fold_" in scores.samples else None,
        "within_folds": within_folds(scores) if "fold_" in scores.samples else None,
    }


def before_recalibration(before: Scores, after: Scores) -> dict[str, Any]:
    """The metrics that recalibration started from, and the paired changes, without discarded embryos."""
    before, after = (without_discarded(scores).labelled() for scores in (before, after))
    return {
        "before": measure(before, **calibration(before)) | {"reliability": reliability(before)},
        "after_minus_before": difference(after, before),
    }


def by_group(scores: Scores, members: pd.Series) -> dict[str, Any]:
    members = members[scores.samples.index]
    return {
        group: measure(scores.take(rows))
        for group, rows in members.groupby(members, observed=True).indices.items()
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


def read_scores(run: Run, split: str) -> list[Scores]:
    """A finished run's `val` or `test` scores, from its predictions.csv."""
    table = read_table(run.predictions_file)
    return from_table(load_card(run.model_file).targets, table[table["split"] == split])
