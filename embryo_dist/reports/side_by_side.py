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
from embryo_dist.evaluation.results import assess, say_metrics, subject, write_results
from embryo_dist.evaluation.selection import Selection
from embryo_dist.formatting import sample_noun
from embryo_dist.models.saved import load_card
from embryo_dist.reports import figures
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.runs import Run
from embryo_dist.shards.reading import Shards
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import to_table
from embryo_dist.terminal import say

MOST_ALL_PAIRED = 5
"""More runs than this are each compared with the first alone."""


def write_side_by_side(
    selections: list[Selection], shards: Shards, options: ReportOptions, out: Path
) -> dict[str, Any]:
    sources, split = [selection.source for selection in selections], selections[0].split
    names = short_names([source.path for source in sources])
    notes = tuple(note for note in selections[0].notes if all(note in other.notes for other in selections))
    each, outliers = {}, {}
    for name, selection in zip(names, selections, strict=True):
        inputs = gather_inputs(selection)
        each[name], outliers[name] = inputs.test[0], inputs.outliers()
        notes += tuple(f"{name}: {note}" for note in selection.notes if note not in notes)
        if (odd := outliers[name]) and odd["embryos"]:
            notes += (f"{name}: {odd['share']:.1%} of the test is unlike its training images.",)
    # Models of different days may each lack some embryos.
    embryos = [pd.Index(scores.samples["embryo"]) for scores in each.values()]
    shared = sorted(set.intersection(*map(set, embryos)))
    if dropped := len(set.union(*map(set, embryos))) - len(shared):
        noun = sample_noun(shards.manifest.preprocessing)
        notes += (f"{dropped} {noun}s are left out because not every run can score them.",)
    each = {name: each[name].take(own.get_indexer(shared)) for name, own in zip(names, embryos, strict=True)}

    pairs = list(itertools.combinations(names, 2))[: len(names) - 1 if len(names) > MOST_ALL_PAIRED else None]
    target = each[names[0]].target
    results: dict[str, Any] = {
        **subject(sources, target, shards, split, notes),
        "test": {name: assess(scores, shards.samples, options) for name, scores in each.items()},
        "differences": {f"{b} minus {a}": difference(each[b], each[a]) for a, b in pairs},
        "outliers": outliers,
        "agreement": agreement(list(each.values())),
    }
    there = Run(out)
    write_table(
        pd.concat(to_table([each[name]], "test").assign(run=name) for name in names), there.predictions_file
    )
    write_page(
        TEMPLATES / "side_by_side.html",
        there.report_file,
        shards.manifest,
        results=results,
        notes=notes,
        titles=target.titles,
        unchecked=any(UNCHECKED in selection.notes for selection in selections),
        cards={name: load_card(source.file) for name, source in zip(names, sources, strict=True)},
        aggregates={name: found["aggregate"] for name, found in results["test"].items()},
        location=shards.location,
        roc=figures.roc(each),
        reliability=figures.reliability(
            [found["reliability"] for found in results["test"].values()], target.classes[-1]
        ),
    )
    write_results(results, out)
    for note in notes:
        say(note)
    for name, found in (*results["test"].items(), *results["differences"].items()):
        say_metrics(found, target, name, shards.manifest)
    say(f"The positive class is {results['positive']}.\nReport: {there.report_file}")
    return results


def short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's own name, or as much of their paths as tells them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    return [str(folder.relative_to(os.path.commonpath(folders))) for folder in folders]
