"""`evaluate`: the report of any model on any shards, or of several side by side."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from embryo_dist.config.evaluation import EvaluateConfig
from embryo_dist.errors import UserError
from embryo_dist.evaluation.checks import check_report_options, shards_for, targets_of
from embryo_dist.evaluation.selection import select
from embryo_dist.models.saved import load_card
from embryo_dist.outputs import EVALUATION, RUN, claimed
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.report import write_report
from embryo_dist.reports.side_by_side import write_side_by_side
from embryo_dist.runs import ModelSource, Run, find_model
from embryo_dist.shards.reading import Shards


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Write report.html, predictions.csv and results.json, and return what the last holds."""
    sources = [_reported(path) for path in config.runs]
    _check_one_task(sources)
    shards = shards_for(sources[0], config.data)
    if home := sources[0].run_on(shards.fingerprint):
        trained = home.config()
        config = replace(
            config,
            subgroups=config.subgroups or trained.subgroups,
            against=config.against or trained.against,
            aggregate=config.aggregate or trained.aggregate,
        )
    check_report_options(shards, config)
    selections = select(sources, shards, config.split, config.unrelated_ids)
    own_folder = home.folder if home and len(sources) == 1 else None
    out = config.out or own_folder or _default_folder(sources, shards, selections[0].split)
    in_place = own_folder and own_folder.resolve() == out.resolve()
    with claimed(RUN if in_place else EVALUATION, out, [shards.location]):
        if not in_place:
            _check_same_subject(Run(out), sources, shards)
        if len(sources) > 1:
            return write_side_by_side(selections, shards, config, out)
        return write_report(gather_inputs(selections[0]), config, out)


def _reported(path: Path) -> ModelSource:
    source = find_model(path)
    if source.run and not source.run.trained:
        raise UserError(f"{source.path} has not finished training: run its `train` command again.")
    return source


def _check_one_task(sources: list[ModelSource]) -> None:
    cards = [load_card(source.file) for source in sources]
    asked = [" and ".join(map(str, targets_of(card))) for card in cards]
    for source, question in zip(sources, asked, strict=True):
        if question != asked[0]:
            raise UserError(
                f"{sources[0].path} predicts {asked[0]} and {source.path} predicts {question}: "
                "evaluate them one at a time."
            )


def _default_folder(sources: list[ModelSource], shards: Shards, split: str) -> Path:
    subject = "\n".join([shards.fingerprint, split, *(str(source.path) for source in sources)])
    name = Path(shards.location).name if len(sources) == 1 else "side-by-side"
    digest = hashlib.sha256(subject.encode()).hexdigest()[:8]
    return sources[0].file.parent / "evaluations" / f"{name}-{digest}"


def _check_same_subject(there: Run, sources: list[ModelSource], shards: Shards) -> None:
    """A report replaces only an earlier one of the same models on the same shards."""
    if there.results_file.exists():
        earlier, paths = there.results(), [str(source.path) for source in sources]
        if (earlier["shards"], earlier["runs"]) != (shards.fingerprint, paths):
            raise UserError(
                f"{there.folder} holds the results of other runs or other shards: choose another --out."
            )
