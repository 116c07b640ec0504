"""How well a score agrees with ordered labels, for many bootstrap resamples at once."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from embryo_dist.stats.bootstrap import Floats, Indices


def weighted_auc(positive: NDArray[np.bool_], score: Floats, weights: Floats) -> Floats:
    """The chance that a positive outscores a negative, a tie counting half, for each row of `weights`."""
    negatives = np.flatnonzero(~positive)[np.argsort(score[~positive])]
    below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    beaten, matched = (np.searchsorted(score[negatives], score[positive], side) for side in ("left", "right"))
    positives = weights[:, positive]
    wins: Floats = (positives * (below[:, beaten] + below[:, matched])).sum(1) / 2
    return np.divide(wins, positives.sum(1) * below[:, -1])


def concordance(labels: Floats, score: Floats, weights: Floats) -> Floats:
    """The same for labels of any number of levels, over the pairs whose labels differ (Harrell's C)."""
    if len(levels := np.unique(labels)) == 2:
        return weighted_auc(labels == levels[1], score, weights)
    wins, pairs = np.zeros((2, len(weights)))
    for higher, won, met in _pairs(labels, score, weights, np.zeros(len(labels), np.int64)):
        wins += (weights[:, higher] * won).sum(1)
        pairs += (weights[:, higher] * met).sum(1)
    return np.divide(wins, pairs)


def pairs_within(groups: Indices, labels: Floats, score: Floats) -> tuple[Floats, Floats]:
    """For each sample, how many of its group with a lower label it outscores, and how many there are."""
    wins, pairs = np.zeros((2, len(labels)))
    for higher, won, met in _pairs(labels, score, np.ones((1, len(labels))), groups):
        wins[higher] += won[0]
        pairs[higher] += met[0]
    return wins, pairs


def _pairs(
    labels: Floats, score: Floats, weights: Floats, groups: Indices
) -> Iterator[tuple[NDArray[np.bool_], Floats, Floats]]:
    """Sort the pairs by the highest bit in which the ranks of their labels differ, so as to list none.

    For each bit: the samples that have it, and the weight of those that each outscores and that it meets.
    """
    levels, ranks = (np.unique(values, return_inverse=True)[1] for values in (labels, score))
    count = len(labels)
    for bit in range(int(levels.max(initial=0)).bit_length()):
        higher = (levels >> bit) % 2 == 1
        blocks = np.unique(groups * count + (levels >> bit + 1), return_inverse=True)[1] * count
        places = blocks + ranks
        lower = np.flatnonzero(~higher)[np.argsort(places[~higher])]
        below = np.pad(weights[:, lower].cumsum(1), ((0, 0), (1, 0)))
        start, beaten, matched, end = (
            below[:, np.searchsorted(places[lower], limit[higher])]
            for limit in (blocks, places, places + 1, blocks + count)
        )
        yield higher, (beaten + matched) / 2 - start, end - start


def quadratic_kappa(first: Floats, second: Floats, weights: Floats) -> Floats:
    """Cohen's kappa with quadratic weights. For numbers that are not grades, it is Lin's coefficient."""
    centre = first.mean() if len(first) else 0  # The squares of large numbers would lose digits.
    a, b, shares = first - centre, second - centre, weights / weights.sum(1, keepdims=True)
    by_chance = shares @ a**2 + shares @ b**2 - 2 * (shares @ a) * (shares @ b)
    disagreement = shares @ (a - b) ** 2
    return np.where(by_chance > 1e-12 * (shares @ a**2), 1 - disagreement / by_chance, np.nan)
