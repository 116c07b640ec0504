"""Several runs on the same embryos: their figures, their paired differences, and how alike they rank."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.metrics import difference
from embryo_dist.evaluation.ranking import agreement
from embryo_dist.evaluation.results import assess, joined, say_metrics, write_results
from embryo_dist.evaluation.selection import Selection
from embryo_dist.formatting import sample_noun
from embryo_dist.reports import figures
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.runs import Run
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import Scores, mean_scores, to_table
from embryo_dist.terminal import say

MOST_ALL_PAIRED = 5
"""More runs than this are each compared with the first alone."""


def write_side_by_side(
    selections: list[list[Selection]], options: ReportOptions, out: Path
) -> dict[str, Any]:
    """`selections` has a list for each run, with more than one for a cross-validation."""
    firsts = [members[0] for members in selections]
    names, shards = short_names([first.source.owner for first in firsts]), firsts[0].task.shards
    notes = tuple(note for note in firsts[0].notes if all(note in other.notes for other in firsts))
    scored, outliers, cards = {}, {}, {}
    for name, members in zip(names, selections, strict=True):
        inputs = gather_inputs(members)
        scored[name], outliers[name], cards[name] = (
            inputs.test,
            inputs.about_outliers(),
            inputs.models[0].card,
        )
        notes += tuple(f"{name}: {note}" for note in members[0].notes if note not in notes)
        if inputs.outliers:
            share = inputs.outliers / len(inputs.test[0])
            notes += (f"{name}: {share:.1%} of the test is unlike its training images.",)
    # Models of different days may each lack some embryos.
    embryos = {name: pd.Index(each[0].samples["embryo"]) for name, each in scored.items()}
    shared = sorted(set.intersection(*map(set, embryos.values())))
    if dropped := len(set.union(*map(set, embryos.values()))) - len(shared):
        noun = sample_noun(shards.manifest.preprocessing)
        notes += (f"{dropped} {noun}s are left out because not every run can score them.",)
    scored = {
        name: [scores.take(embryos[name].get_indexer(shared)) for scores in scored[name]] for name in names
    }

    targets, sections = [scores.target for scores in scored[names[0]]], []
    for index, target in enumerate(targets):
        each = {name: scored[name][index] for name in names}
        # `predict` gives each fold of a cross-validation a vote.
        ensemble = mean_scores(
            [each[name] for name, members in zip(names, selections, strict=True) for _ in members]
        )
        block = _compared(each, ensemble, shards.samples, options)
        labelled = {name: scores.labelled() for name, scores in each.items()}
        curves = [found["reliability"] for found in block["test"].values()]
        sections.append({
            "target": target,
            "results": block,
            "roc": figures.roc(labelled) if target.positive else None,
            "reliability": figures.reliability(curves, target),
        })  # fmt: skip
    blocks: list[Any] = [section["results"] for section in sections]
    results, there = joined(targets, blocks, firsts, notes) | {"outliers": outliers}, Run(out)
    write_table(
        pd.concat(to_table(scored[name], "test").assign(run=name) for name in names), there.predictions_file
    )
    write_page(
        TEMPLATES / "side_by_side.html",
        there.report_file,
        shards.manifest,
        results=results,
        sections=sections,
        notes=notes,
        unchecked=any(UNCHECKED in first.notes for first in firsts),
        cards=cards,
        location=shards.location,
    )
    write_results(results, out)
    for note in notes:
        say(note)
    for target, block in zip(targets, blocks, strict=True):
        for name, found in (
            *block["test"].items(),
            ("their ensemble", block["ensemble"]),
            *block["differences"].items(),
        ):
            say_metrics(found, target.headline, name, shards.manifest, signed="patients" not in found)
        say(
            f"The positive class is {target.positive}."
            if target.positive
            else f"The score is {target.meaning}."
        )
    say(f"Report: {there.report_file}")
    return results


def _compared(
    each: dict[str, Scores], ensemble: Scores, everyone: pd.DataFrame, options: ReportOptions
) -> dict[str, Any]:
    known = {name: scores.labelled() for name, scores in each.items()}
    pairs = list(itertools.combinations(each, 2))[: len(each) - 1 if len(each) > MOST_ALL_PAIRED else None]
    return {
        "test": {name: assess(scores, everyone, options) for name, scores in each.items()},
        "ensemble": assess(ensemble, everyone, options),
        "differences": {f"{b} minus {a}": difference(known[b], known[a]) for a, b in pairs},
        "agreement": agreement(list(each.values())),
    }


def short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's own name, or as much of their paths as tells them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    return [str(folder.relative_to(os.path.commonpath(folders))) for folder in folders]
