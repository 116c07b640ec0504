"""The one check that validation and test are blind, against the record of what a model has seen.

What was trained on can serve neither. What was validated on cannot serve test. What was only tested on can
serve again. One seen image, at any time and under any id, bars all of its patient's embryos.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from embryo_dist.data.task import Task
from embryo_dist.errors import UserError
from embryo_dist.evaluation.seen import UNKNOWN, is_of
from embryo_dist.formatting import sample_noun
from embryo_dist.shards.copies import find_copies, image_hashes
from embryo_dist.shards.identifiers import among
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Indices

TRAIN, VAL, TEST = range(3)
"""Indices into `SPLITS`. A patient can serve no later split than the earliest in which she has served."""

SEEN = "seen"
"""The split of a sample that is left out."""

UNCHECKED = (
    "Overlap could not be checked: the model, or its --init ancestor, came as a file with no record of its "
    "patients and images. The figures hold only if it has seen none of these."
)
IDS_ALONE = (
    "Overlap was checked by patient ids alone for a run of 0.2.0 whose shards are gone, so its images under "
    "other ids would not be found."
)


@dataclass(frozen=True, eq=False)
class Overlap:
    """For each sample of some shards, the earliest split in which its patient has served, or else TEST."""

    proven: Indices
    """By her images, or by her id in the very same shards."""
    by_id: Indices
    """By her id in other shards, which may be a coincidence."""
    notes: tuple[str, ...]
    """What could not be checked."""

    def __or__(self, other: Self) -> "Overlap":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return Overlap(np.minimum(self.proven, other.proven), np.minimum(self.by_id, other.by_id), notes)

    def can_serve(self, splits: pd.Series) -> NDArray[np.bool_]:
        """Whether each of some samples, indexed by row, can serve in its split."""
        return np.greater_equal(np.minimum(self.proven, self.by_id)[splits.index], _needed(splits))

    def without_ids(self) -> Self:
        return replace(self, by_id=np.full_like(self.by_id, TEST))


def _needed(split: str | pd.Series) -> Indices:
    """The earliest split in which a patient may have served, if she is to be scored in this one."""
    return np.where(np.isin(split, ["train", "val"]), VAL, TEST)


def find_overlap(record: pd.DataFrame, shards: Shards, splits: Sequence[str], unrelated_ids: bool) -> Overlap:
    """Look for `record` in these `splits` of the shards. With `unrelated_ids`, equal ids mean nothing."""
    patients = shards.samples["patient"]
    notes = [UNCHECKED] if (record["split"] == UNKNOWN).any() else []
    record = record.assign(served=pd.Index(SPLITS).get_indexer(record["split"])).query("served >= 0")
    record = record.sort_values("served", kind="stable")  # So that the first copy is the earliest.
    proofs, elsewhere = record[is_of(record, shards)], record[~is_of(record, shards)]

    hashed, copies = elsewhere[elsewhere["hash"] != ""], elsewhere[:0]
    if len(hashed):
        rows = np.flatnonzero(shards.samples["split"].isin(splits))
        first = find_copies(image_hashes(shards, rows), hashed["hash"])
        copies = hashed.iloc[first[first >= 0]].assign(patient=patients.iloc[rows[first >= 0]].to_numpy())
    if len(hashed) < len(elsewhere):
        notes += [] if unrelated_ids else [IDS_ALONE]
        renamed = set(copies["patient"]) - among(copies["patient"], record["patient"])
        if renamed or (unrelated_ids and len(copies)):
            raise UserError(
                "These shards hold images of a run that recorded only ids, so nothing else shows whom it has "
                "seen: build them with its patient ids and --group-by, and leave out --unrelated-ids."
            )
    earliest = pd.concat([proofs, copies]).groupby("patient")["served"].min()

    by_id = np.full(len(patients), TEST)
    for served in () if unrelated_ids else (VAL, TRAIN):
        by_id[patients.isin(among(patients, elsewhere["patient"][elsewhere["served"] == served]))] = served
    return Overlap(patients.map(earliest).fillna(TEST).to_numpy(np.int64), by_id, tuple(notes))


def blind(task: Task, overlap: Overlap, split: str, fold: bool = False) -> tuple[Task, tuple[str, ...]]:
    """`leave_out_seen`, once it is sure who was seen, and most of the split (or `fold`) is left."""
    rows, serves = task.rows(split), _needed(split)
    patients = task.shards.samples["patient"].iloc[rows]
    proven, named = overlap.proven[rows] < serves, overlap.by_id[rows] < serves
    if proven.sum() > len(rows) / 2 or (named & ~proven).any():
        fix = "build the shards with --extend on the ones it trained on"
        if split == "val":
            fix = "use its --folds and --fold, on its shards or on ones built with --extend"
        if fold:
            fix = "every patient is tested in some fold, so start from a model of other patients"
        if (named & ~proven).any():
            fix += ", or pass --unrelated-ids if these are other people whose ids merely coincide"
        raise UserError(
            f"The model or its --init ancestor has already seen {patients[proven | named].nunique()} of the "
            f"{patients.nunique()} patients to be {'validated on' if split == 'val' else 'tested'}"
            f"{', or their images' * bool(proven.any())}: {fix}."
        )
    return leave_out_seen(task, overlap, split)


def leave_out_seen(task: Task, overlap: Overlap, split: str) -> tuple[Task, tuple[str, ...]]:
    """The task without those who cannot serve as `val`, `test` or `all`, and a sentence that counts them."""
    rows = task.rows(split)
    seen = rows[overlap.proven[rows] < _needed(split)]
    if not len(seen):
        return task, ()
    splits = task.shards.samples["split"].copy()
    splits.iloc[seen] = SEEN
    note = (
        f"Left out of {'validation' if split == 'val' else 'the test'}: {len(seen)} of {len(rows)} "
        f"{sample_noun(task.shards.manifest.preprocessing)}s, as the model or its --init ancestor has seen "
        "them or their patients."
    )
    return task.with_split(splits), (note,)
