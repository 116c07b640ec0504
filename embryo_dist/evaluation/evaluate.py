"""`evaluate`: the report of any run on any shards, or of several runs side by side."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from embryo_dist.config.evaluation import EvaluateConfig
from embryo_dist.errors import UserError
from embryo_dist.evaluation.checks import (
    check_own_images,
    check_report_options,
    count_seen,
    labelled_task,
    matching_task,
    own_images,
    refuse_seen,
    shards_for,
)
from embryo_dist.evaluation.evidence import gather_evidence, tested_rows, trained_on
from embryo_dist.evaluation.report import write_report
from embryo_dist.evaluation.side_by_side import write_side_by_side
from embryo_dist.models.saved import Card, load_card
from embryo_dist.outputs import EVALUATION, RUN, claimed
from embryo_dist.runs import Run, finished_run
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.task import Task


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Write report.html, predictions.csv and results.json, and return what the last holds."""
    runs = [_reported_run(folder) for folder in config.runs]
    cards = [load_card(run.model_file) for run in runs]
    _check_one_task(runs, cards)
    shards = shards_for(runs[0], config.data)
    tasks = [matching_task(card, shards)[0] for card in cards]
    if trained_on(runs[0], shards):
        trained = runs[0].config()
        config = replace(
            config,
            subgroups=config.subgroups or trained.subgroups,
            against=config.against or trained.against,
            aggregate=config.aggregate or trained.aggregate,
        )
    check_report_options(shards, config)
    split, notes = _blind_split(runs, tasks, config)
    out = config.out or _default_folder(runs, shards, split)
    in_place = [run.folder.resolve() for run in runs] == [out.resolve()] and trained_on(runs[0], shards)
    with claimed(RUN if in_place else EVALUATION, out, [shards.location]):
        if not in_place:
            _check_same_subject(Run(out), runs, shards)
        if len(runs) > 1:
            return write_side_by_side(runs, shards, split, notes, config, out)
        evidence = gather_evidence(runs[0], shards, split)
        return write_report(replace(evidence, notes=(*notes, *evidence.notes)), config, out)


def _reported_run(folder: Path) -> Run:
    run = finished_run(folder)
    if not run.results_file.is_file():
        raise UserError(f"{folder} holds no {run.results_file.name}: run its `train` command again.")
    return run


def _check_one_task(runs: list[Run], cards: list[Card]) -> None:
    asked = [f"{labelled_task(card)} ({', '.join(card.classes)})" for card in cards]
    for run, question in zip(runs, asked, strict=True):
        if question != asked[0]:
            raise UserError(
                f"{runs[0].folder} predicts {asked[0]} and {run.folder} predicts {question}: "
                "evaluate them one at a time."
            )


def _blind_split(runs: list[Run], tasks: list[Task], config: EvaluateConfig) -> tuple[str, tuple[str, ...]]:
    """`test` or `all`: the rows to report on, of whose patients no run has seen any. Also says why."""
    shards = tasks[0].shards
    # `train` has checked a run's own test split, and no declaration makes its own patients strangers.
    visitors = [run for run in runs if not trained_on(run, shards)]
    at_home = len(visitors) < len(runs)
    for run in visitors:
        check_own_images(run, shards, config.unrelated_ids)
        at_home |= config.unrelated_ids and not own_images(run, shards).empty
    if at_home and config.split == "all":
        raise UserError("These shards hold the images that the model trained on: leave out --split all.")
    seen = {patient for run in visitors for patient in run.patients()}
    known = count_seen(seen, shards.samples["patient"])
    strangers = not at_home and (config.unrelated_ids or not known)
    split = config.split if config.split != "auto" else "all" if strangers else "test"
    for task in tasks:
        rows = tested_rows(task, split)
        if not config.unrelated_ids:
            refuse_seen(seen, shards.samples["patient"].iloc[rows])
        task.labels(rows)  # Refuses a class that the model does not know.
    if known and config.unrelated_ids:
        return split, (f"{known} patient ids match ones seen in training, and were declared unrelated.",)
    if known and not at_home:
        return split, (f"Only the test split is reported: training saw {known} of the other patients.",)
    return split, ("Every split is reported: training saw none of these patients.",) if split == "all" else ()


def _default_folder(runs: list[Run], shards: Shards, split: str) -> Path:
    if len(runs) == 1 and trained_on(runs[0], shards):
        return runs[0].folder
    subject = "\n".join([shards.fingerprint, split, *(str(run.folder) for run in runs)])
    name = Path(shards.location).name if len(runs) == 1 else "side-by-side"
    return runs[0].folder / "evaluations" / f"{name}-{hashlib.sha256(subject.encode()).hexdigest()[:8]}"


def _check_same_subject(there: Run, runs: list[Run], shards: Shards) -> None:
    """A report replaces only an earlier one of the same runs on the same shards."""
    if there.results_file.exists():
        earlier = there.results()
        if (earlier["shards"], earlier["runs"]) != (shards.fingerprint, [str(run.folder) for run in runs]):
            raise UserError(
                f"{there.folder} holds the results of other runs or other shards: choose another --out."
            )
