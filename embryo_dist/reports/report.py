"""The report of one model, ensemble or cross-validation: its page, figures, predictions and results."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.schema import to_values
from embryo_dist.config.training import Execution
from embryo_dist.errors import UserError, in_a_line
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.checks import described
from embryo_dist.evaluation.cohort import describe, left_out, sizes
from embryo_dist.evaluation.metrics import measure
from embryo_dist.evaluation.raters import Ratings, read_ratings
from embryo_dist.evaluation.results import assess, before_recalibration, joined, leading, write_results
from embryo_dist.evaluation.transfers import without_discarded
from embryo_dist.formatting import framing
from embryo_dist.inference.outliers import no_limits
from embryo_dist.reports import figures
from embryo_dist.reports.figure_files import clear_figures, save_figures
from embryo_dist.reports.gallery import CASES, gallery
from embryo_dist.reports.inputs import OUT_OF_FOLD, ReportInputs
from embryo_dist.reports.page import TEMPLATES, write_page
from embryo_dist.reports.summary import say_target
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import to_table
from embryo_dist.terminal import counted, say

Results = dict[str, Any]

OF_A_TRAINED_ENCODER = (
    *("method", "head", "temperature", "epochs", "patience", "batch_size", "chunk_size", "optimizer", "lr"),
    *("batchnorm", "albumentations", *(field.name for field in fields(Execution))),
)
"""Options that a frozen encoder's run has, and never uses."""


class PageNotDrawn(UserError):
    """report.html is missing. The other files of the report are written."""


def write_report(inputs: ReportInputs, options: ReportOptions, out: Path, page: bool = True) -> Results:
    """Write the files, results.json last, and print the test metrics."""
    selection, there = inputs.selections[0], Run(out)
    task, run = selection.task, selection.source.run
    say("writing the report")
    targets = [scores.target for scores in inputs.test]
    ratings = read_ratings(task.shards.samples, targets, options.raters)
    blocks = [_target_results(inputs, index, options, each) for index, each in enumerate(ratings)]
    # Only a run on its own shards was trained and validated on the splits that have those names.
    splits = SPLITS if inputs.val else (selection.split,)
    results = joined(targets, blocks, [selection], selection.notes) | {
        "hpi": task.hpi,
        "covariates": [covariate.name for covariate in task.covariates],
        "cohort": describe(task, splits, inputs.test[0].samples, options.subgroups),
        "outliers": inputs.about_outliers(),
        "trained_with": run.provenance()["trained_with"] if run else {},
    }
    tables = [
        to_table(each, split) for split, each in (("val", inputs.val), (inputs.key, inputs.test)) if each
    ]
    write_table(pd.concat(tables), there.predictions_file)
    clear_figures(out)
    failure = None
    try:
        if page:
            _draw(inputs, results, blocks, out)
    except Exception as error:  # Whatever a figure, Grad-CAM or the template raises, the numbers stand.
        there.report_file.unlink(missing_ok=True)  # An earlier page would contradict them.
        failure = error
    write_results(results, out)

    tested = "Out of fold" if inputs.key == OUT_OF_FOLD else "Test"
    for note in selection.notes:
        say(note)
    for target, block in zip(targets, blocks, strict=True):
        heading = tested + f", {target.name}" * (len(targets) > 1)
        say_target(target, block, block[inputs.key], heading, task.shards.manifest)
    say(_about_outliers(inputs))
    if failure:
        again = (
            "the same command"
            if inputs.key == OUT_OF_FOLD or inputs.recalibrated
            else "`embryo-dist evaluate`"
        )
        raise PageNotDrawn(
            f"{there.report_file} could not be drawn ({in_a_line(failure)}), but all else is saved: "
            f"{again} draws it again."
        ) from failure
    if page:
        say(f"Report: {there.report_file}")
    return results


def _target_results(
    inputs: ReportInputs, index: int, options: ReportOptions, ratings: Ratings | None
) -> Results:
    test, task, split = inputs.test[index], inputs.selections[0].task, inputs.selections[0].split
    change = inputs.recalibrated.get(index)
    return {
        "threshold": test.target.rule.get("threshold"),
        "calibration": inputs.calibration(index),
        **({"recalibration": before_recalibration(change.before, test)} if change else {}),
        **({} if inputs.val is None else {"val": measure(inputs.val[index].labelled())}),
        inputs.key: assess(test, task.shards.samples, options, ratings),
        "splits": sizes(task, test.target, split),
        "left_out": left_out(task, test.target, split),
    }


def _section(inputs: ReportInputs, index: int, block: Results, out: Path) -> dict[str, Any]:
    """One target's part of the page. Its figures are saved too."""
    scores, lead = without_discarded(inputs.test[index]).labelled(), leading(block[inputs.key])
    target, bins = scores.target, {"After": lead["reliability"]}
    if change := block.get("recalibration"):
        bins["Before"] = change["before"]["reliability"]
    plots = {
        "reliability": figures.reliability(bins, target),
        "confusion": figures.confusion(lead["confusion"], target) if target.classes else None,
        "scatter": None if target.classes else figures.scatter(scores),
        "roc": figures.roc({target.positive: scores}) if target.positive else None,
        "precision_recall": figures.precision_recall(scores) if target.positive else None,
        "decision_curve": figures.decision_curve(lead["decision_curve"]) if target.positive else None,
    }
    count = max(CASES // len(inputs.test), 2)
    return {
        "target": target,
        "results": block,
        "test": block[inputs.key],
        "lead": lead,
        "figures": save_figures(plots, out, target.name),
        "right": gallery(inputs, index, count, right=True),
        "wrong": gallery(inputs, index, count, right=False),
    }


def _draw(inputs: ReportInputs, results: Results, blocks: list[Results], out: Path) -> None:
    selection, card = inputs.selections[0], inputs.models[0].card
    run, shards = selection.source.run, selection.task.shards
    plots = {
        "tsne": None if inputs.features is None else figures.tsne(inputs.test[0], inputs.features),
        "training": figures.training_curves(run.metrics() if run and run.metrics_file.is_file() else []),
    }
    method = described(selection.source).method
    unused = OF_A_TRAINED_ENCODER if method == "frozen" else ()
    write_page(
        TEMPLATES / "report.html",
        Run(out).report_file,
        shards.manifest,
        results=results,
        sections=[_section(inputs, index, block, out) for index, block in enumerate(blocks)],
        figures=save_figures(plots, out),
        notes=selection.notes,
        outliers=_about_outliers(inputs),
        name=selection.source.owner.name,
        card=replace(card, method=method),
        models=len(inputs.models),
        out_of_fold=inputs.key == OUT_OF_FOLD,
        recalibrated=bool(inputs.recalibrated),
        input=framing(card.preprocessing, card.hpi),
        config=run and {key: value for key, value in to_values(run.config()).items() if key not in unused},
        unchecked=UNCHECKED in selection.notes,
        held_out=shards.manifest.test_where or shards.manifest.test_after,
        location=shards.location,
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
