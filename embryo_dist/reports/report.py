"""One model's report on one set of shards: predictions.csv, report.html and results.json."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError, in_a_line
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.metrics import measure
from embryo_dist.evaluation.results import assess, left_out, say_metrics, sizes, subject, write_results
from embryo_dist.formatting import framing, sample_noun
from embryo_dist.inference.outliers import no_limits
from embryo_dist.models.saved import Model
from embryo_dist.reports import figures
from embryo_dist.reports.inputs import ReportInputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import to_table
from embryo_dist.targets.target import Target
from embryo_dist.terminal import counted, say


class PageNotDrawn(UserError):
    """report.html is missing. The other files of the report are written."""


def write_report(inputs: ReportInputs, options: ReportOptions, out: Path) -> dict[str, Any]:
    """Write the three files, results.json last, and print the test metrics."""
    selection, (test,), there = inputs.selection, inputs.test, Run(out)
    task, target, source = selection.task, test.target, selection.source
    say("writing the report")
    reason = None if target.calibrated else "the model had too little validation data"
    unknown = {"fitted": target.calibrated, "temperature": None, "reason": reason}
    provenance = source.run.provenance() if source.run else {"calibration": {}, "trained_with": {}}
    results: dict[str, Any] = {
        **subject([source], target, task.shards, selection.split, selection.notes),
        "hpi": task.hpi,
        "threshold": getattr(target, "threshold", None),
        "calibration": provenance["calibration"].get(target.name, unknown),
        **({} if inputs.val is None else {"val": measure(inputs.val[0])}),
        "test": assess(test, task.shards.samples, options),
        "outliers": inputs.outliers(),
        "splits": sizes(task, selection.split),
        "left_out": left_out(task),
        "trained_with": provenance["trained_with"],
    }
    tables = [to_table(each, split) for split, each in (("val", inputs.val), ("test", inputs.test)) if each]
    write_table(pd.concat(tables), there.predictions_file)
    failure = None
    try:
        _draw(inputs, results, there.report_file)
    except Exception as error:  # Whatever a figure, Grad-CAM or the template raises, the numbers stand.
        there.report_file.unlink(missing_ok=True)  # An earlier page would contradict them.
        failure = error
    write_results(results, out)
    _announce(results, target, task.shards.manifest)
    say(_about_outliers(results, inputs.model))
    if failure:
        raise PageNotDrawn(
            f"{there.report_file} could not be drawn ({in_a_line(failure)}), but all else is saved: "
            "`embryo-dist evaluate` draws it again."
        ) from failure
    say(f"Report: {there.report_file}")
    return results


def _draw(inputs: ReportInputs, results: dict[str, Any], page: Path) -> None:
    selection = inputs.selection
    run, model, test, shards = selection.source.run, inputs.model, inputs.test[0], selection.task.shards
    card = model.card
    write_page(
        TEMPLATES / "report.html",
        page,
        shards.manifest,
        results=results,
        notes=selection.notes,
        titles=test.target.titles,
        outliers=_about_outliers(results, model),
        name=selection.source.path.name,
        card=card,
        input=framing(card.preprocessing, card.hpi),
        config=run and to_values(run.config()),
        unchecked=UNCHECKED in selection.notes,
        held_out=shards.manifest.test_where or shards.manifest.test_after,
        location=shards.location,
        roc=figures.roc({test.target.classes[-1]: test}),
        reliability=figures.reliability([results["test"]["reliability"]], test.target.classes[-1]),
        tsne=figures.tsne(test, inputs.features),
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


def _announce(results: dict[str, Any], target: Target, manifest: Manifest) -> None:
    for note in results["notes"]:
        say(note)
    say_metrics(results["test"], target, "Test", manifest)
    if wholes := results["test"]["aggregate"]:
        say_metrics(wholes, target, f"By {wholes['by']}", manifest)
    threshold = (
        "" if results["threshold"] is None else f", predicted from a score of {results['threshold']:.3f}"
    )
    say(f"The positive class is {results['positive']}{threshold}.")
    if not results["calibration"]["fitted"]:
        say(f"Scores are not calibrated and no threshold was fitted: {results['calibration']['reason']}.")
