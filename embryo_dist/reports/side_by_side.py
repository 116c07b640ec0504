"""Several runs on the same embryos: their figures, their paired differences, and how alike they rank."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.checks import described
from embryo_dist.evaluation.metrics import difference
from embryo_dist.evaluation.ranking import agreement
from embryo_dist.evaluation.raters import Ratings, read_ratings
from embryo_dist.evaluation.results import assess, joined, leading, write_results
from embryo_dist.evaluation.selection import Selection
from embryo_dist.evaluation.transfers import without_discarded
from embryo_dist.formatting import sample_noun
from embryo_dist.reports import figures
from embryo_dist.reports.figure_files import clear_figures, save_figures
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.reports.summary import say_meaning, say_metrics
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
            described(members[0].source),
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

    targets, blocks, sections = [scores.target for scores in scored[names[0]]], [], []
    clear_figures(out)
    for index, ratings in enumerate(read_ratings(shards.samples, targets, options.raters)):
        each = {name: scored[name][index] for name in names}
        # `predict` gives each fold of a cross-validation a vote.
        ensemble = mean_scores(
            [each[name] for name, members in zip(names, selections, strict=True) for _ in members]
        )
        blocks.append(_compared(each, ensemble, shards.samples, options, ratings))
        sections.append(_section(each, blocks[-1], out))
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
    for section in sections:
        target, alone = section["target"], ", transferred alone" * section["discards"]
        rows = section["runs"] | {"their ensemble": section["ensemble"]} | section["differences"]
        for name, found in rows.items():
            heading = f"{target.name}: " * (len(targets) > 1) + name + alone
            say_metrics(found, target.headline, heading, shards.manifest, signed="patients" not in found)
        say_meaning(target)
    say(f"Report: {there.report_file}")
    return results


def _compared(
    each: dict[str, Scores],
    ensemble: Scores,
    everyone: pd.DataFrame,
    options: ReportOptions,
    ratings: Ratings | None,
) -> dict[str, Any]:
    block: dict[str, Any] = {
        "test": {name: assess(scores, everyone, options, ratings) for name, scores in each.items()},
        "ensemble": assess(ensemble, everyone, options, ratings),
        "differences": _differences(each),
        "agreement": agreement(list(each.values())),
    }
    if leading(block["ensemble"]) is not block["ensemble"]:
        transferred = {name: without_discarded(scores) for name, scores in each.items()}
        block["transferred_differences"] = _differences(transferred)
    return block


def _differences(each: dict[str, Scores]) -> dict[str, Any]:
    pairs = list(itertools.combinations(each, 2))[: len(each) - 1 if len(each) > MOST_ALL_PAIRED else None]
    return {f"{b} minus {a}": difference(each[b].labelled(), each[a].labelled()) for a, b in pairs}


def _section(each: dict[str, Scores], block: dict[str, Any], out: Path) -> dict[str, Any]:
    """One target's part of the page, without discarded embryos. Its figures are saved too."""
    shown = {name: without_discarded(scores).labelled() for name, scores in each.items()}
    target, runs = next(iter(each.values())).target, {name: leading(block["test"][name]) for name in each}
    plots = {
        "roc": figures.roc(shown) if target.positive else None,
        "reliability": figures.reliability({name: runs[name]["reliability"] for name in runs}, target),
    }
    return {
        "target": target,
        "runs": runs,
        "ensemble": leading(block["ensemble"]),
        "discards": "transferred_differences" in block,
        "differences": block.get("transferred_differences", block["differences"]),
        "agreement": block["agreement"],
        "figures": save_figures(plots, out, target.name),
    }


def short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's own name, or as much of their paths as tells them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    return [str(folder.relative_to(os.path.commonpath(folders))) for folder in folders]
