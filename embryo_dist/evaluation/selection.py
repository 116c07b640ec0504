"""Which embryos of some shards finished models can be tested on."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from embryo_dist.data.task import Task, choose_task
from embryo_dist.errors import UserError
from embryo_dist.evaluation.blind import TEST, Overlap, blind, find_overlap, leave_out_seen
from embryo_dist.evaluation.checks import matching_task
from embryo_dist.evaluation.seen import read_record, shards_name
from embryo_dist.models.saved import load_card
from embryo_dist.runs import ModelSource
from embryo_dist.shards.identifiers import among
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards


@dataclass(frozen=True, eq=False)
class Selection:
    source: ModelSource
    task: Task
    """As this model reads the shards, without anyone whom any of the models has seen."""
    split: str
    """The rows to test on: `test` or `all`."""
    notes: tuple[str, ...]
    where: tuple[str, ...] = ()
    """As `evaluate` was given it."""


def select(
    sources: Sequence[ModelSource],
    shards: Shards,
    split: str = "test",
    unrelated_ids: bool = False,
    where: Sequence[str] = (),
) -> list[Selection]:
    """A selection for each model. The split `auto` is all of shards that are new to the models.

    `where` takes the place of the cohort that a run has on its own shards.
    """
    matched = [matching_task(load_card(source.file), shards) for source in sources]
    homes = [source.run_on(shards.fingerprint) for source in sources]
    if any(homes) and split == "all":
        raise UserError("These shards hold the images that the model trained on: leave out --split all.")
    searched = ("val", "test") if any(homes) else SPLITS
    overlaps, known = [], set()
    for source, home in zip(sources, homes, strict=True):
        record = read_record(source.path, shards)
        # On a run's own shards, `train` has already asked whether equal ids are a coincidence.
        overlap = find_overlap(record, shards, searched, unrelated_ids and not home)
        overlaps.append(overlap.without_ids() if home else overlap)
        known |= among(shards.samples["patient"], record["patient"][record["split"] != "test"])
    together = functools.reduce(operator.or_, overlaps)
    split, reasons = ("test", ()) if any(homes) else _choose_split(shards, together, split)
    if known and unrelated_ids and not all(homes):
        reasons = (f"{len(known)} patient ids match ones seen in training, and were declared unrelated.",)

    selections = []
    for source, (task, notes), home, overlap in zip(sources, matched, homes, overlaps, strict=True):
        if home:
            trained = home.config()
            if source.crossval and trained.all_patients:
                raise UserError(
                    f"{source.crossval} trained on every patient of these shards, and its report is their "
                    "test: name other shards with --data."
                )
            if trained.folds and not (source.crossval or where):
                task = task.with_split(
                    choose_task(shards, trained, trained.unfreeze == 0).shards.samples["split"]
                )
            task = task.where(where or trained.where)
            if source.crossval:
                notes += overlap.notes
            else:
                task, left_out = leave_out_seen(task, overlap, "val")
                notes += (*home.provenance()["notes"], *left_out)
        else:
            task, notes = task.where(where), notes + overlap.notes
        task, left_out = _blind(source, task, together, split)
        task.check(split)
        notes += _unknown_categories(task, split)
        selections.append(
            Selection(source, task, split, tuple(dict.fromkeys(reasons + notes + left_out)), tuple(where))
        )
    return selections


def _blind(source: ModelSource, task: Task, overlap: Overlap, split: str) -> tuple[Task, tuple[str, ...]]:
    try:
        return blind(task, overlap, split)
    except UserError:
        if shards_name(task.shards) not in load_card(source.file).recalibrated_on:
            raise
        raise UserError(
            f"{source.owner} was recalibrated on these shards, so it has already seen their patients: read "
            "the report that was written with it, or name other shards with --data."
        ) from None


def _unknown_categories(task: Task, split: str) -> tuple[str, ...]:
    return tuple(filter(None, (each.note(task.samples(task.rows(split))) for each in task.covariates)))


def _choose_split(shards: Shards, overlap: Overlap, split: str) -> tuple[str, tuple[str, ...]]:
    """`test` or `all`, and why."""
    proven, named = overlap.proven < TEST, overlap.by_id < TEST
    if split == "auto":
        split = "test" if named.any() or proven.mean() > 0.5 else "all"
    known = shards.samples["patient"][(proven | named) & (shards.samples["split"] != "test")].nunique()
    if split == "test":
        note = f"Only the test split is reported: training saw {known} of the other patients."
        return split, (note,) if known else ()
    strangers = not (proven.any() or overlap.notes)
    return split, (f"Every split is reported{': training saw none of these patients' * strangers}.",)
