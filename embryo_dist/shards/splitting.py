"""Assign whole patients to train, val and test, or to folds."""

import hashlib

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.shards.copies import components, group_copies, listed_hashes
from embryo_dist.shards.identifiers import among, loose, run_together
from embryo_dist.shards.manifest import SPLITS

TEST_SHARE, VAL_SHARE = 0.15, 0.1
"""Payá et al.: 15% for test, and 10% of the rest for validation."""
MOST_CLASSES = 12
"""A column with more values is a measurement or a note, and is not balanced."""
MOST_TIMES = 4
ONE_MOVE_IN, MOST_MOVES = 20, 25
"""Labels may move one patient in 20 into a split, and as many out. So any two tables share 90% of it."""
FEWEST_MOVES = 2
"""In a split too small for that, so many may move to supply a class that would be lacking."""
MOST_TRIED = 200
"""How many patients of each class are tried for a move."""
NEAR_ENOUGH = 0.005
"""A class whose share is off by less is balanced."""
_OPEN, _TRAIN, _VAL, _TEST = -1, 0, 1, 2


def link_patients(samples: pd.DataFrame) -> pd.Series:
    """Each sample's group: its patient, with any whose id may be hers or who have a copy of her image."""
    patient, names = pd.factorize(samples["patient"], sort=True)
    spelling, spellings = pd.factorize(np.array([loose(name) for name in names], object))
    together = pd.Index(spellings).get_indexer([run_together(name) for name in names])
    copied = group_copies(listed_hashes(samples))
    one = np.r_[spelling, spelling[patient]]
    other = np.r_[np.where(together < 0, spelling, together), spelling[patient[copied]]]
    group = components(len(spellings), one, other)[spelling]
    return pd.Series(pd.Series(names).groupby(group).transform("first").array[patient], samples.index)


def check_given(rows: pd.DataFrame, groups: pd.Series) -> None:
    """Refuse given splits that part a group."""
    given = rows[rows["split"] != ""]
    first = given[["split", "patient"]].groupby(groups[given.index]).transform("first")
    if (parted := given["split"] != first["split"]).any():
        one, other = first.loc[parted.idxmax()], given.loc[parted.idxmax()]
        pair, splits = f"{one['patient']} and {other['patient']}", f"both {one['split']} and {other['split']}"
        if one["patient"] == other["patient"]:
            raise UserError(f"Patient {one['patient']} is in {splits}: give all her embryos the same split.")
        if among([one["patient"]], [other["patient"]]):
            raise UserError(
                f"{pair} may be one patient, who would be in {splits}: "
                "give both the same split, or ids that differ in more than punctuation."
            )
        raise UserError(
            f"{pair} have copies of one image, which would be in {splits}: "
            "remove the copy, or give both the same split."
        )


def assign_splits(
    samples: pd.DataFrame, groups: pd.Series, labels: list[str], seed: int, *, test_is_fixed: bool
) -> pd.Series:
    """Each sample's split. A group keeps the split that any of its samples was given.

    The rest are drawn by their ids alone. Then a few are moved, to bring the classes into proportion.
    """
    check_given(samples, groups)
    group = _shuffled_numbers(groups.map({name: loose(name) for name in groups.unique()}), seed)
    counts, classes = _strata(samples, labels, group)
    chosen = np.full(len(counts), _OPEN)
    np.maximum.at(chosen, group, pd.Index(SPLITS).get_indexer(samples["split"]))
    free = chosen == _OPEN
    chosen[free] = _TRAIN
    if not test_is_fixed:
        test = _draw(chosen == _TEST, free, counts[:, -1], TEST_SHARE)
        chosen[_balance(test, free, counts, classes, TEST_SHARE, spare=2)] = _TEST
    # From the other end, so that a change to test leaves val alone.
    rest = np.flatnonzero(chosen != _TEST)[::-1]
    val = _draw(chosen[rest] == _VAL, free[rest], counts[rest, -1], VAL_SHARE)
    chosen[rest[_balance(val, free[rest], counts[rest], classes, VAL_SHARE, spare=1)]] = _VAL
    return pd.Series(pd.array(SPLITS, dtype=str).take(chosen[group]), samples.index)


def _draw(given: np.ndarray, free: np.ndarray, sizes: np.ndarray, share: float) -> np.ndarray:
    """Which groups are in a split: those `given`, and the first `free` ones up to its share of samples."""
    waiting = np.flatnonzero(free)
    lacking = share * sizes.sum() - sizes[given].sum()
    count = max((sizes[waiting].cumsum() - sizes[waiting] / 2 < lacking).sum(), not given.any())
    inside = given.copy()
    inside[waiting[: min(count, max((~given).sum() - 1, 0))]] = True  # One is left to train on.
    return inside


def _balance(
    inside: np.ndarray, free: np.ndarray, counts: np.ndarray, classes: np.ndarray, share: float, spare: int
) -> np.ndarray:
    """Move the few groups into a split, or out of it, that do most for the proportions of its classes.

    `spare` groups of each class should stay outside: one for each split that is still to be made.
    """
    moves, inside = min(inside.sum() // ONE_MOVE_IN, MOST_MOVES), inside.copy()
    common = (counts > 0).sum(axis=0) > spare
    tallies = np.stack([counts[:, common], counts[:, common] > 0], axis=1)  # [groups, 2, strata]
    all_samples, all_groups = tallies.sum(axis=0)

    def cost(held: np.ndarray) -> np.ndarray:
        """A class that a split would lack outweighs any share, and most so in a column of few classes."""
        samples, groups = np.moveaxis(held, -2, 0)
        lacking = ((groups == 0) + np.maximum(groups + spare - all_groups, 0)) / classes[common]
        off = np.maximum(np.abs(samples / all_samples - share) - NEAR_ENOUGH, 0) * bool(moves)
        return np.sum(MOST_CLASSES * lacking + off**2, axis=-1)

    tried = _first_of_each_class(counts, free & inside) | _first_of_each_class(counts, free & ~inside)
    held, left = tallies[inside].sum(axis=0), np.full(2, moves or FEWEST_MOVES)  # Moves in, and moves out.
    while len(movable := np.flatnonzero(tried & (left[inside.astype(int)] > 0))):
        options = held + np.where(inside[movable], -1, 1)[:, None, None] * tallies[movable]
        after = cost(options)
        if after.min() >= cost(held):
            break
        best, held = movable[after.argmin()], options[after.argmin()]
        left[int(inside[best])] -= 1
        inside[best] ^= True
    return inside


def _first_of_each_class(counts: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    chosen = np.zeros(len(counts), bool)
    for stratum in counts.T:
        chosen[np.flatnonzero(eligible & (stratum > 0))[:MOST_TRIED]] = True
    return chosen


def assign_folds(samples: pd.DataFrame, groups: pd.Series, labels: list[str], folds: int) -> np.ndarray:
    """Each sample's fold, from 0. Like the split, it holds for all tasks and times."""
    group = _shuffled_numbers(groups, 0)
    counts, classes = _strata(samples, labels, group)
    chosen = _one_of_each_class(counts > 0, classes, folds)
    held = np.stack([counts[chosen == fold].sum(0) for fold in range(folds)]).astype(float)
    weight = 1 / counts.sum(0)
    for at in np.flatnonzero(chosen == _OPEN):
        # As seats go to parties by Sainte-Laguë: to the fold that is furthest below its share.
        chosen[at] = (((2 * held + counts[at]) * weight) @ counts[at]).argmin()
        held[chosen[at]] += counts[at]
    return chosen[group]


def _one_of_each_class(present: np.ndarray, classes: np.ndarray, folds: int) -> np.ndarray:
    """Give each fold one group of each class: columns of few classes first, and their rarest class first."""
    chosen = np.full(len(present), _OPEN)
    most = max(classes.min(), len(chosen) / max(5, folds))
    for stratum in np.lexsort((present.sum(0), classes)):
        for fold in range(folds):
            candidates = np.flatnonzero(present[:, stratum] & (chosen == _OPEN))
            if (chosen == fold).sum() < most and not present[chosen == fold, stratum].any():
                chosen[candidates[:1]] = fold
    return chosen


def _shuffled_numbers(groups: pd.Series, seed: int) -> np.ndarray:
    """Each sample's group as a number, in an order that only the groups' names and `seed` decide."""
    names = sorted(groups.unique(), key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    numbers: np.ndarray = pd.Index(names).get_indexer(groups)
    return numbers


def _strata(samples: pd.DataFrame, labels: list[str], group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's samples in each stratum, and how many classes each stratum's column has.

    A stratum is one class of one column at one time; the last holds every sample.
    """
    times = [samples["hpi"]] if 1 < samples["hpi"].nunique() <= MOST_TIMES else []
    counts, classes, size = [], [], group.max() + 1
    for name in labels:
        values = samples[name].where(samples[name] != "")
        if 1 < values.nunique() <= MOST_CLASSES:
            stratum = samples.groupby([values, *times]).ngroup().to_numpy()
            for number in range(int(np.nanmax(stratum)) + 1):
                counts.append(np.bincount(group[stratum == number], minlength=size).astype(np.int32))
                classes.append(values.nunique())
    counts.append(np.bincount(group, minlength=size).astype(np.int32))
    return np.stack(counts, axis=1), np.array([*classes, MOST_CLASSES + 1])
