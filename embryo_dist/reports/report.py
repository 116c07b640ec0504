"""One model's report on one set of shards: predictions.csv, report.html and results.json."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.metrics import TITLES, measure
from embryo_dist.evaluation.results import assess, left_out, say_figures, sizes, subject, write_results
from embryo_dist.formatting import framing, sample_noun
from embryo_dist.inference.outliers import no_limits
from embryo_dist.models.saved import Model
from embryo_dist.reports import figures
from embryo_dist.reports.inputs import ReportInputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say


class PageNotDrawn(UserError):
    """report.html is missing. The other files of the report are written."""


def write_report(evidence: ReportInputs, options: ReportOptions, out: Path) -> dict[str, Any]:
    """Write the three files, results.json last, and print the test figures."""
    card, task, test, there = evidence.model.card, evidence.task, evidence.test, Run(out)
    say("writing the report")
    splits = {"test": test} if evidence.val is None else {"val": evidence.val, "test": test}
    results: dict[str, Any] = {
        **subject([evidence.source], card, task.shards, evidence.split, evidence.notes),
        "hpi": task.hpi,
        "threshold": card.threshold if len(card.classes) == 2 else None,
        "calibration": evidence.calibration,
        **({} if evidence.val is None else {"val": measure(evidence.val)}),
        "test": assess(test, task.shards.samples, options),
        "outliers": evidence.outliers(),
        "splits": sizes(task, evidence.split),
        "left_out": left_out(task),
        "trained_with": evidence.trained_with,
    }
    write_table(pd.concat(scores.table(split) for split, scores in splits.items()), there.predictions_file)
    failure = None
    try:
        _draw(evidence, results, there.report_file)
    except Exception as error:  # Whatever a figure, Grad-CAM or the template raises, the numbers stand.
        there.report_file.unlink(missing_ok=True)  # An earlier page would contradict them.
        failure = error
    write_results(results, out)
    _announce(results, task.shards.manifest)
    say(_about_outliers(results, evidence.model))
    if failure:
        cause = ": ".join([type(failure).__name__, *str(failure).splitlines()[:1]])
        raise PageNotDrawn(
            f"{there.report_file} could not be drawn ({cause}), but all else is saved: "
            "`embryo-dist evaluate` draws it again."
        ) from failure
    say(f"Report: {there.report_file}")
    return results


def _draw(evidence: ReportInputs, results: dict[str, Any], page: Path) -> None:
    run, model, test, shards = evidence.source.run, evidence.model, evidence.test, evidence.task.shards
    card = model.card
    write_page(
        TEMPLATES / "report.html",
        page,
        shards.manifest,
        results=results,
        notes=evidence.notes,
        titles=TITLES,
        outliers=_about_outliers(results, model),
        name=evidence.source.path.name,
        card=card,
        input=framing(card.preprocessing, card.hpi),
        config=run and to_values(run.config()),
        unchecked=UNCHECKED in evidence.notes,
        held_out=shards.manifest.test_where or shards.manifest.test_after,
        location=shards.location,
        roc=figures.roc({card.classes[-1]: test}),
        reliability=figures.reliability([results["test"]["reliability"]], card.classes[-1]),
        tsne=figures.tsne(test, evidence.features),
        curves=figures.training_curves(run.metrics() if run and run.metrics_file.is_file() else []),
        right=figures.gallery(model, shards, test, right=True),
        wrong=figures.gallery(model, shards, test, right=False),
    )


def _about_outliers(results: dict[str, Any], model: Model) -> str:
    if (outliers := results["outliers"]) is None:
        return no_limits(model)
    tested = counted(results["test"]["embryos"], sample_noun(model.card.preprocessing))
    if not outliers["embryos"]:
        return f"Of the {tested} tested, none is unlike the training images."
    return (
        f"Unlike the training images: {outliers['embryos']} of {tested} ({outliers['share']:.1%}). "
        "These figures include them, though predict would give them no score."
    )


def _announce(results: dict[str, Any], manifest: Manifest) -> None:
    for note in results["notes"]:
        say(note)
    say_figures(results["test"], "Test", manifest)
    if wholes := results["test"]["aggregate"]:
        say_figures(wholes, f"By {wholes['by']}", manifest)
    threshold = "" if results["threshold"] is None else f", called from a score of {results['threshold']:.3f}"
    say(f"The positive class is {results['positive']}{threshold}.")
    if not results["calibration"]["fitted"]:
        say(f"Scores are not calibrated and no threshold was fitted: {results['calibration']['reason']}.")
