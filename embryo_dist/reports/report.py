"""The report of one model, ensemble or cross-validation: predictions.csv, report.html and results.json."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError, in_a_line
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.cohort import left_out, sizes
from embryo_dist.evaluation.metrics import measure
from embryo_dist.evaluation.results import assess, joined, say_metrics, write_results
from embryo_dist.formatting import framing
from embryo_dist.inference.outliers import no_limits
from embryo_dist.reports import figures
from embryo_dist.reports.gallery import CASES, gallery
from embryo_dist.reports.inputs import OUT_OF_FOLD, ReportInputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import to_table
from embryo_dist.targets.target import Target
from embryo_dist.terminal import counted, say

Results = dict[str, Any]


class PageNotDrawn(UserError):
    """report.html is missing. The other files of the report are written."""


def write_report(inputs: ReportInputs, options: ReportOptions, out: Path, page: bool = True) -> Results:
    """Write the three files, results.json last, and print the test metrics."""
    selection, there = inputs.selections[0], Run(out)
    task, run = selection.task, selection.source.run
    say("writing the report")
    targets = [scores.target for scores in inputs.test]
    blocks = [_target_results(inputs, index, options) for index in range(len(targets))]
    results = joined(targets, blocks, [selection], selection.notes) | {
        "hpi": task.hpi,
        "covariates": [covariate.name for covariate in task.covariates],
        "outliers": inputs.about_outliers(),
        "trained_with": run.provenance()["trained_with"] if run else {},
    }
    tables = [
        to_table(each, split) for split, each in (("val", inputs.val), (inputs.key, inputs.test)) if each
    ]
    write_table(pd.concat(tables), there.predictions_file)
    failure = None
    try:
        if page:
            _draw(inputs, results, blocks, there.report_file)
    except Exception as error:  # Whatever a figure, Grad-CAM or the template raises, the numbers stand.
        there.report_file.unlink(missing_ok=True)  # An earlier page would contradict them.
        failure = error
    write_results(results, out)

    for note in selection.notes:
        say(note)
    for target, block in zip(targets, blocks, strict=True):
        heading = ("Out of fold" if inputs.key == OUT_OF_FOLD else "Test") + f", {target.name}" * (
            len(targets) > 1
        )
        _announce(target, block, block[inputs.key], heading, task.shards.manifest)
    say(_about_outliers(inputs))
    if failure:
        again = "the same command" if inputs.key == OUT_OF_FOLD else "`embryo-dist evaluate`"
        raise PageNotDrawn(
            f"{there.report_file} could not be drawn ({in_a_line(failure)}), but all else is saved: "
            f"{again} draws it again."
        ) from failure
    if page:
        say(f"Report: {there.report_file}")
    return results


def _target_results(inputs: ReportInputs, index: int, options: ReportOptions) -> Results:
    test, task, split = inputs.test[index], inputs.selections[0].task, inputs.selections[0].split
    return {
        "threshold": test.target.rule.get("threshold"),
        "calibration": inputs.calibration(index),
        **({} if inputs.val is None else {"val": measure(inputs.val[index].labelled())}),
        inputs.key: assess(test, task.shards.samples, options),
        "splits": sizes(task, test.target, split),
        "left_out": left_out(task, test.target, split),
    }


def _draw(inputs: ReportInputs, results: Results, blocks: list[Results], page: Path) -> None:
    selection, card = inputs.selections[0], inputs.models[0].card
    run, shards, sections = selection.source.run, selection.task.shards, []
    for index, (scores, block) in enumerate(zip(inputs.test, blocks, strict=True)):
        known, count = scores.labelled(), max(CASES // len(blocks), 2)
        sections.append({
            "target": scores.target,
            "results": block,
            "test": block[inputs.key],
            "roc": figures.roc({scores.target.positive: known}) if scores.target.positive else None,
            "scatter": None if scores.target.classes else figures.scatter(known),
            "reliability": figures.reliability([block[inputs.key]["reliability"]], scores.target),
            "right": gallery(inputs, index, count, right=True),
            "wrong": gallery(inputs, index, count, right=False),
        })  # fmt: skip
    write_page(
        TEMPLATES / "report.html",
        page,
        shards.manifest,
        results=results,
        sections=sections,
        notes=selection.notes,
        outliers=_about_outliers(inputs),
        name=selection.source.owner.name,
        card=card,
        models=len(inputs.models),
        out_of_fold=inputs.key == OUT_OF_FOLD,
        input=framing(card.preprocessing, card.hpi),
        config=run and to_values(run.config()),
        unchecked=UNCHECKED in selection.notes,
        held_out=shards.manifest.test_where or shards.manifest.test_after,
        location=shards.location,
        tsne=None if inputs.features is None else figures.tsne(inputs.test[0], inputs.features),
        curves=figures.training_curves(run.metrics() if run and run.metrics_file.is_file() else []),
    )


def _about_outliers(inputs: ReportInputs) -> str:
    if inputs.outliers is None:
        return no_limits(inputs.models[0])
    scores = inputs.test[0]
    tested = counted(len(scores), scores.noun)
    if not inputs.outliers:
        return f"Of the {tested} tested, none is unlike the training images."
    return (
        f"Unlike the training images: {inputs.outliers} of {tested} ({inputs.outliers / len(scores):.1%}). "
        "These figures include them, though predict would give them no score."
    )


def _announce(target: Target, block: Results, test: Results, heading: str, manifest: Manifest) -> None:
    say_metrics(test, target.headline, heading, manifest)
    if within := test["within_folds"]:
        say_metrics(within, {"mean": "AUC" if target.positive else "Concordance"}, "Within folds", manifest)
    if (transfers := test["transfers"]) and transfers["discarded"]["embryos"]:
        say_metrics(transfers["transferred"], target.headline, "Transferred alone", manifest)
    if wholes := test["aggregate"]:
        say_metrics(wholes, target.headline, f"By {wholes['by']}", manifest)
    if ablations := test["ablations"]:
        titles = {"covariates": "Columns alone", "images": "Images alone", "both": "Both"}
        say_metrics(ablations["scores"], titles, "AUC" if target.positive else "Concordance", manifest)
    threshold = "" if block["threshold"] is None else f", predicted from a score of {block['threshold']:.3f}"
    say(
        f"The positive class is {target.positive}{threshold}."
        if target.positive
        else f"The score is {target.meaning}."
    )
    if not block["calibration"]["fitted"]:
        say(f"Scores are not calibrated and no threshold was fitted: {block['calibration']['reason']}.")
