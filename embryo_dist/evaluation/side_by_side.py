"""Several runs on the same embryos: their figures, their paired differences, and how alike they rank."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation import figures
from embryo_dist.evaluation.checks import matching_task
from embryo_dist.evaluation.evidence import gather_evidence, trained_on
from embryo_dist.evaluation.metrics import TITLES, difference
from embryo_dist.evaluation.page import TEMPLATES, write_page
from embryo_dist.evaluation.ranking import agreement
from embryo_dist.evaluation.results import assess, say_figures, subject, write_results
from embryo_dist.evaluation.scores import Scores, read_scores
from embryo_dist.evaluation.words import sample_noun
from embryo_dist.runs import Run
from embryo_dist.shards.reading import Shards
from embryo_dist.tables import write_table
from embryo_dist.terminal import say

MOST_ALL_PAIRED = 5
"""More runs than this are each compared with the first alone."""


def write_side_by_side(
    runs: list[Run], shards: Shards, split: str, notes: tuple[str, ...], options: ReportOptions, out: Path
) -> dict[str, Any]:
    names = short_names([run.folder for run in runs])
    each = dict(zip(names, (_scores(run, shards, split) for run in runs), strict=True))
    for name, scores in each.items():
        notes += tuple(f"{name}: {note}" for note in matching_task(scores.card, shards)[1])
    # Models of different days may each lack some embryos.
    embryos = [pd.Index(scores.samples["embryo"]) for scores in each.values()]
    shared = sorted(set.intersection(*map(set, embryos)))
    if dropped := len(set.union(*map(set, embryos))) - len(shared):
        noun = sample_noun(shards.manifest.preprocessing)
        notes += (f"{dropped} {noun}s are left out because not every run can score them.",)
    each = {name: each[name].take(own.get_indexer(shared)) for name, own in zip(names, embryos, strict=True)}

    pairs = list(itertools.combinations(names, 2))[: len(names) - 1 if len(names) > MOST_ALL_PAIRED else None]
    card = each[names[0]].card
    results: dict[str, Any] = {
        **subject(runs, card, shards, split, notes),
        "test": {name: assess(scores, shards.samples, options) for name, scores in each.items()},
        "differences": {f"{b} minus {a}": difference(each[b], each[a]) for a, b in pairs},
        "agreement": agreement(list(each.values())),
    }
    there = Run(out)
    write_table(
        pd.concat(each[name].table("test").assign(run=name) for name in names), there.predictions_file
    )
    write_page(
        TEMPLATES / "side_by_side.html",
        there.report_file,
        shards.manifest,
        results=results,
        notes=notes,
        titles=TITLES,
        cards={name: scores.card for name, scores in each.items()},
        aggregates={name: found["aggregate"] for name, found in results["test"].items()},
        location=shards.location,
        roc=figures.roc(each),
        reliability=figures.reliability(
            [found["reliability"] for found in results["test"].values()], card.classes[-1]
        ),
    )
    write_results(results, out)
    for note in notes:
        say(note)
    for name, found in (*results["test"].items(), *results["differences"].items()):
        say_figures(found, name, shards.manifest)
    say(f"The positive class is {results['positive']}.\nReport: {there.report_file}")
    return results


def short_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's own name, or as much of their paths as tells them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    return [str(folder.relative_to(os.path.commonpath(folders))) for folder in folders]


def _scores(run: Run, shards: Shards, split: str) -> Scores:
    if not trained_on(run, shards):
        return gather_evidence(run, shards, split).test
    saved = read_scores(run, "test")
    samples = shards.samples.iloc[matching_task(saved.card, shards)[0].rows("test")]
    rows = pd.Index(samples["embryo"]).get_indexer(saved.samples["embryo"])
    return replace(saved, samples=samples.iloc[rows])
