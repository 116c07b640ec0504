"""`evaluate`: the report of any model on any shards, or of several side by side."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from embryo_dist.config.evaluation import EvaluateConfig
from embryo_dist.errors import UserError
from embryo_dist.evaluation.checks import check_report_options, shards_for
from embryo_dist.evaluation.selection import Selection, select
from embryo_dist.inference.ensemble import question
from embryo_dist.models.saved import load_card
from embryo_dist.outputs import EVALUATION, RUN, claimed
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.recalibrate import recalibrate
from embryo_dist.reports.report import write_report
from embryo_dist.reports.side_by_side import write_side_by_side
from embryo_dist.runs import ModelSource, Run, find_models


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Write report.html, figures/, predictions.csv and results.json, and return what the last holds."""
    named = [_finished(path) for path in config.runs]
    sources = [source for members in named for source in members]
    _check_one_task(sources)
    shards = shards_for(sources[0], config.data)
    if home := sources[0].run_on(shards.fingerprint):
        trained = home.config()
        config = replace(
            config,
            subgroups=config.subgroups or trained.subgroups,
            against=config.against or trained.against,
            raters=config.raters or trained.raters,
            aggregate=config.aggregate or trained.aggregate,
        )
    found = iter(select(sources, shards, config.split, config.unrelated_ids, config.where))
    selections = [[next(found) for _ in members] for members in named]
    first, owners = selections[0][0], [members[0].owner for members in named]
    check_report_options(first.task.shards, config, first.task.targets)
    if config.recalibrate:
        return recalibrate(selections[0], config, config.out or _default_folder(owners, first, config))
    own_folder = home.folder if home and len(sources) == 1 and not config.where else None
    out = config.out or own_folder or _default_folder(owners, first, config)
    in_place = own_folder and own_folder.resolve() == out.resolve()
    with claimed(RUN if in_place else EVALUATION, out, [shards.location]):
        if not in_place:
            _check_same_subject(Run(out), owners, first)
        if len(named) > 1:
            return write_side_by_side(selections, config, out)
        return write_report(gather_inputs(selections[0]), config, out)


def _finished(path: Path) -> list[ModelSource]:
    sources = find_models(path)
    if any(source.run and not source.run.trained for source in sources):
        raise UserError(f"{path} has not finished training: run its command again.")
    return sources


def _check_one_task(sources: list[ModelSource]) -> None:
    first, *others = (question(load_card(source.file)) for source in sources)
    for source, other in zip(sources[1:], others, strict=True):
        if other != first:
            raise UserError(
                f"{sources[0].owner} predicts {first} and {source.owner} predicts {other}: "
                "evaluate them one at a time."
            )


def _default_folder(owners: list[Path], first: Selection, config: EvaluateConfig) -> Path:
    shards = first.task.shards
    subject = "\n".join([shards.fingerprint, first.split, *map(str, owners), *first.where])
    name = Path(shards.location).name if len(owners) == 1 else "side-by-side"
    if config.recalibrate:
        name, subject = f"{name}-recalibrated", f"{subject}\n{config.sensitivity}"
    digest = hashlib.sha256(subject.encode()).hexdigest()[:8]
    return (first.source.crossval or first.source.file.parent) / "evaluations" / f"{name}-{digest}"


def _check_same_subject(there: Run, owners: list[Path], first: Selection) -> None:
    """A report replaces only an earlier one of the same models on the same shards and cohort."""
    if there.results_file.exists():
        earlier, subject = (
            there.results(),
            (first.task.shards.fingerprint, [*map(str, owners)], [*first.where]),
        )
        if (earlier["shards"], earlier["runs"], earlier.get("where", [])) != subject:
            raise UserError(
                f"{there.folder} holds the results of other runs or other shards: choose another --out."
            )
