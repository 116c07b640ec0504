"""What is refused before any scoring: unsuitable shards, and columns that cannot be read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import to_values
from embryo_dist.data.task import Task, choose_time
from embryo_dist.errors import UserError
from embryo_dist.evaluation.raters import read_ratings
from embryo_dist.models.saved import Card, load_card, targets_of
from embryo_dist.runs import ModelSource
from embryo_dist.shards.channels import converted
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.targets.columns import column, grades, groups
from embryo_dist.targets.target import Target


def check_report_options(shards: Shards, options: ReportOptions, targets: Sequence[Target] = ()) -> None:
    if targets:
        read_ratings(shards.samples, targets, options.raters)
    for name in options.subgroups:
        groups(shards.samples, name)
    for wanted in options.against:
        grades(shards.samples, wanted)
    if options.aggregate:
        wholes = column(shards.samples, options.aggregate)
        if (shards.samples["patient"][wholes != ""].groupby(wholes).nunique() > 1).any():
            raise UserError(
                f"One {options.aggregate} spans several patients, so --aggregate cannot average over it: "
                "name a column that lies within a patient, or use --subgroups."
            )


def matching_task(card: Card, shards: Shards) -> tuple[Task, tuple[str, ...]]:
    """A model's task on any shards, with a sentence for each way in which they were made differently."""
    targets = targets_of(card)
    stored, shards = shards.manifest.preprocessing, converted(shards, card.preprocessing)
    hpi, notes = matching_time(card, shards)
    if _form(stored) != _form(card.preprocessing):
        notes += (f"These shards hold {_form(stored)}, and are read as {_form(card.preprocessing)}.",)
    for role, needed in (("task", targets), ("covariate", card.covariates)):
        for each in needed:
            if not {each.name, each.gardner} & shards.manifest.labels.keys():
                raise UserError(
                    f"These shards have no column {each.gardner or each.name}, the model's {role}: "
                    "build them with that label."
                )
    task = Task.of(shards, targets, hpi, card.covariates)
    return task, notes + task.notes


def matching_time(card: Card, shards: Shards) -> tuple[float | None, tuple[str, ...]]:
    """The time at which a model can read these shards, labelled or not, and the same sentences."""
    ours, theirs = card.preprocessing, shards.manifest.preprocessing
    if _form(ours) != _form(theirs):
        raise UserError(
            f"The model takes {_form(ours)}, and these shards hold {_form(theirs)}: "
            "build them again with the --size, --planes and --crop of the shards that it trained on."
        )
    if theirs.hpi and card.hpi is not None and card.hpi not in theirs.hpi:
        raise UserError(f"The model reads embryos at {card.hpi:g} hpi: build these shards with that --hpi.")
    hpi = choose_time(shards, card.hpi if theirs.hpi else None)
    expected, found = to_values(ours) | {"hpi": card.hpi}, to_values(theirs) | {"hpi": hpi}
    notes = tuple(
        f"These shards were made with {name} {found[name] or 'unset'}, the model's with {value or 'unset'}."
        for name, value in expected.items()
        if found[name] != value and name != "camera"  # That differs between any two sets.
    )
    return hpi, notes


def shards_for(source: ModelSource, data: str | None) -> Shards:
    """The shards that `--data` names, or else those that the model trained on."""
    if data:
        return open_shards(data)
    if not source.run:
        raise UserError(f"{source.path} is a model without its run: name the shards with --data.")
    location = source.run.config().data
    if "://" not in location and not Path(location).exists():
        raise UserError(f"{source.path} trained on {location}, which is gone: name the shards with --data.")
    return open_shards(location)


def described(source: ModelSource) -> Card:
    """A model's card, for a page. Before 0.4.0, that of a frozen encoder named a method that never ran."""
    card = load_card(source.file)
    return replace(card, method="frozen") if source.run and source.run.config().unfreeze == 0 else card


def _form(stored: Preprocessing) -> str:
    planes = "one plane" if stored.channels == 1 else f"{stored.channels} planes"
    return f"{stored.size} px in {'colour' if stored.colour else planes}"
