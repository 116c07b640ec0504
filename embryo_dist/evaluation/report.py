"""One model's report on one set of shards: predictions.csv, report.html and results.json."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.schema import to_values
from embryo_dist.evaluation import figures
from embryo_dist.evaluation.evidence import Evidence
from embryo_dist.evaluation.metrics import TITLES, measure
from embryo_dist.evaluation.page import TEMPLATES, write_page
from embryo_dist.evaluation.results import assess, left_out, say_figures, sizes, subject, write_results
from embryo_dist.evaluation.words import framing
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.terminal import say


def write_report(evidence: Evidence, options: ReportOptions, out: Path) -> dict[str, Any]:
    """Write the three files, results.json last, and print the test figures."""
    run, model, task, test = evidence.run, evidence.model, evidence.task, evidence.test
    card, shards = model.card, task.shards
    say("writing the report")
    splits = {"test": test} if evidence.val is None else {"val": evidence.val, "test": test}
    results: dict[str, Any] = {
        **subject([run], card, shards, evidence.split, evidence.notes),
        "hpi": task.hpi,
        "threshold": card.threshold if len(card.classes) == 2 else None,
        "calibration": evidence.calibration,
        **({} if evidence.val is None else {"val": measure(evidence.val)}),
        "test": assess(test, shards.samples, options),
        "splits": sizes(task, evidence.split),
        "left_out": left_out(task),
        "trained_with": evidence.trained_with,
    }
    write_table(pd.concat(scores.table(split) for split, scores in splits.items()), Run(out).predictions_file)
    write_page(
        TEMPLATES / "report.html",
        Run(out).report_file,
        shards.manifest,
        results=results,
        notes=evidence.notes,
        titles=TITLES,
        name=run.folder.name,
        card=card,
        input=framing(card.preprocessing, card.hpi),
        config=to_values(run.config()),
        held_out=shards.manifest.test_where or shards.manifest.test_after,
        location=shards.location,
        roc=figures.roc({card.classes[-1]: test}),
        reliability=figures.reliability([results["test"]["reliability"]], card.classes[-1]),
        tsne=figures.tsne(test, evidence.features),
        curves=figures.training_curves(run.metrics() if run.metrics_file.is_file() else []),
        right=figures.gallery(model, shards, test, right=True),
        wrong=figures.gallery(model, shards, test, right=False),
    )
    write_results(results, out)
    _announce(results, shards.manifest, Run(out).report_file)
    return results


def _announce(results: dict[str, Any], manifest: Manifest, page: Path) -> None:
    for note in results["notes"]:
        say(note)
    say_figures(results["test"], "Test", manifest)
    if wholes := results["test"]["aggregate"]:
        say_figures(wholes, f"By {wholes['by']}", manifest)
    threshold = "" if results["threshold"] is None else f", called from a score of {results['threshold']:.3f}"
    say(f"The positive class is {results['positive']}{threshold}.")
    if not results["calibration"]["fitted"]:
        say(f"Scores are not calibrated and no threshold was fitted: {results['calibration']['reason']}.")
    say(f"Report: {page}")
