"""Assign whole patients to train, val and test, or to folds, with each label's classes in proportion."""

import hashlib

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS

SHARES = np.array([0.85 * 0.9, 0.85 * 0.1, 0.15])
"""Payá et al.: 15% for test, and 10% of the rest for validation."""
MOST_CLASSES = 12
"""A column with more values is a measurement or a note, and is not balanced."""
MOST_TIMES = 4
_OPEN = -1


def link_patients(samples: pd.DataFrame) -> pd.Series:
    """Each sample's group: its patient, joined with any who share an identical image with her."""
    if "digest" not in samples:
        return samples["patient"]
    leader: dict[str, str] = {}

    def find(patient: str) -> str:
        while (above := leader.get(patient, patient)) != patient:
            leader[patient] = patient = leader.get(above, above)
        return patient

    shared = samples.loc[samples["digest"].duplicated(keep=False), ["digest", "patient"]].drop_duplicates()
    first: dict[str, str] = {}
    for digest, patient in shared.itertuples(index=False):
        low, high = sorted((find(first.setdefault(digest, patient)), find(patient)))
        leader[high] = low
    return samples["patient"].map(find)


def check_given(rows: pd.DataFrame, groups: pd.Series) -> None:
    """Refuse given splits that part a patient's embryos, or identical images."""
    given = rows[rows["split"] != ""]
    first = given[["split", "patient"]].groupby(groups[given.index]).transform("first")
    if (parted := given["split"] != first["split"]).any():
        one, other = first.loc[parted.idxmax()], given.loc[parted.idxmax()]
        splits = f"both {one['split']} and {other['split']}"
        if one["patient"] == other["patient"]:
            raise UserError(f"Patient {one['patient']} is in {splits}: give all her embryos the same split.")
        raise UserError(
            f"{one['patient']} and {other['patient']} have identical images, which would be in {splits}: "
            "remove the duplicate, or give both the same split."
        )


def assign_splits(
    samples: pd.DataFrame, groups: pd.Series, labels: list[str], seed: int, *, test_is_fixed: bool
) -> pd.Series:
    """Each sample's split. A group keeps the split that any of its samples was given."""
    check_given(samples, groups)
    given = pd.Index(SPLITS).get_indexer(samples["split"])
    dealt = _deal(samples, groups, labels, seed, given, SHARES, [0, 1] if test_is_fixed else [0, 2, 1])
    return pd.Series(pd.array(SPLITS, dtype=str).take(dealt), samples.index)


def assign_folds(samples: pd.DataFrame, groups: pd.Series, labels: list[str], folds: int) -> np.ndarray:
    """Each sample's fold, from 0. Like the split, it holds for all tasks and times."""
    return _deal(samples, groups, labels, 0, np.full(len(samples), _OPEN), np.ones(folds), [*range(folds)])


def _deal(
    samples: pd.DataFrame,
    groups: pd.Series,
    labels: list[str],
    seed: int,
    given: np.ndarray,
    shares: np.ndarray,
    allowed: list[int],
) -> np.ndarray:
    """Each sample's index into `shares`: its group's `given` one, or else one of those `allowed`."""
    names = sorted(groups.unique(), key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    group = pd.Index(names).get_indexer(groups)
    chosen = np.full(len(names), _OPEN)
    np.maximum.at(chosen, group, given)
    counts, classes = _strata(samples, labels, group, len(names))
    _reach_every_split(chosen, counts, classes, shares, allowed)
    held = np.stack([counts[chosen == split].sum(0) for split in range(len(shares))]).astype(float)
    weight = 1 / np.outer(shares, counts.sum(0))
    for at in np.flatnonzero(chosen == _OPEN):
        # As seats go to parties by Sainte-Laguë: to the split that is furthest below its share.
        excess = ((2 * held + counts[at]) * weight) @ counts[at]
        chosen[at] = min(allowed, key=excess.__getitem__)
        held[chosen[at]] += counts[at]
    return chosen[group]


def _strata(
    samples: pd.DataFrame, labels: list[str], group: np.ndarray, size: int
) -> tuple[np.ndarray, list[int]]:
    """Each group's samples in each stratum, and how many classes each stratum's column has.

    A stratum is one class of one column at one time; the last holds every sample.
    """
    times = [samples["hpi"]] if 1 < samples["hpi"].nunique() <= MOST_TIMES else []
    counts, classes = [], []
    for name in labels:
        values = samples[name].where(samples[name] != "")
        if 1 < values.nunique() <= MOST_CLASSES:
            stratum = samples.groupby([values, *times]).ngroup().to_numpy()
            for number in range(int(np.nanmax(stratum)) + 1):
                counts.append(np.bincount(group[stratum == number], minlength=size).astype(np.int32))
                classes.append(values.nunique())
    counts.append(np.bincount(group, minlength=size).astype(np.int32))
    return np.stack(counts, axis=1), [*classes, MOST_CLASSES + 1]


def _reach_every_split(
    chosen: np.ndarray, counts: np.ndarray, classes: list[int], shares: np.ndarray, allowed: list[int]
) -> None:
    """Give each split one group of each class: columns of few classes first, and their rarest class first."""
    present = counts > 0
    for stratum in np.lexsort((present.sum(0), classes)):
        for split in allowed:
            # Many small subgroups must not use up a small set's training patients.
            most = max(min(classes), len(chosen) / max(5, len(allowed)))
            room = (split == 0 and shares[0] > shares[1]) or (chosen == split).sum() < most
            candidates = np.flatnonzero(present[:, stratum] & (chosen == _OPEN))
            if room and len(candidates) and not present[chosen == split, stratum].any():
                chosen[candidates[0]] = split
