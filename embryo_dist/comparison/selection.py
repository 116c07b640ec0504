"""Which images two runs can fairly be compared on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embryo_dist.config.comparison import CompareConfig
from embryo_dist.errors import UserError
from embryo_dist.evaluation.blind import find_overlap
from embryo_dist.evaluation.checks import matching_time
from embryo_dist.evaluation.seen import read_record
from embryo_dist.models.saved import Card
from embryo_dist.runs import ModelSource
from embryo_dist.shards.reading import Shards


@dataclass(frozen=True)
class Selection:
    rows: NDArray[np.int64]
    """Shuffled, with a patient's samples kept apart for as long as other patients remain."""
    notes: list[str]


def select(
    runs: Sequence[ModelSource], cards: Sequence[Card], shards: Shards, config: CompareConfig
) -> Selection:
    _check_one_task(runs, cards)
    (hpi, a_notes), (_, b_notes) = (matching_time(card, shards) for card in cards)
    notes = list(dict.fromkeys([*a_notes, *b_notes]))
    samples = shards.samples[shards.samples["split"].isin(config.splits)]
    if hpi is not None:
        samples = samples[samples["hpi"] == hpi]
    offered = len(samples)

    for run in runs:
        overlap = find_overlap(read_record(run.path, shards), shards, config.splits, config.unrelated_ids)
        notes += [note for note in overlap.notes if note not in notes]
        samples = samples[overlap.can_serve(samples["split"])]
    seen = f"{offered - len(samples)} of the {offered} images"
    if len(samples) < 2:
        why = f"a model has seen the patients of {seen}" if len(samples) < offered else f"there are {offered}"
        raise UserError(
            f"Too few images are left in {' and '.join(config.splits)} ({why}): choose other --splits or "
            "--data, or pass --unrelated-ids if these are other people whose ids merely coincide."
        )
    if len(samples) < offered:
        notes.append(f"{seen} are left out, because a model has seen their patients.")

    shuffled = samples.sample(frac=1, random_state=0)
    turn = shuffled.groupby("patient").cumcount().sort_values(kind="stable")
    if len(turn) > config.samples:
        notes.append(f"{config.samples} of the {len(turn)} images are used; --samples sets how many.")
    return Selection(turn.index.to_numpy()[: config.samples], notes)


def _check_one_task(runs: Sequence[ModelSource], cards: Sequence[Card]) -> None:
    for run, card in zip(runs, cards, strict=True):
        if not card.targets:
            raise UserError(
                f"{run.path} was trained without labels and predicts nothing: give it a classifier with "
                f"`train --init {run.path} --unfreeze 0` on labelled shards, and compare that run."
            )
        if len(card.targets) > 1 or card.covariates or not card.targets[0].classes:
            raise UserError(
                f"compare takes models of one task of classes, with no covariates, unlike {run.path}: "
                f"make one of its encoder with `train --init {run.path} --unfreeze 0`."
            )
    a, b = (
        f"{card.targets[0].name} ({', '.join(sorted(card.targets[0].classes))})"
        + ("" if card.hpi is None else f" at {card.hpi:g} hpi")
        for card in cards
    )
    if a != b:
        raise UserError(f"One run predicts {a} and the other {b}: compare two runs of one task.")
