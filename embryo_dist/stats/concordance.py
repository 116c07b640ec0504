"""How often a score puts two samples in the order of their labels, for many bootstrap resamples at once."""

import numpy as np
from numpy.typing import NDArray

from embryo_dist.stats.bootstrap import Floats


def weighted_auc(positive: NDArray[np.bool_], score: Floats, weights: Floats) -> Floats:
    """The chance that a positive outscores a negative, a tie counting half, for each row of `weights`."""
    negatives = np.flatnonzero(~positive)[np.argsort(score[~positive])]
    below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    beaten, matched = (np.searchsorted(score[negatives], score[positive], side) for side in ("left", "right"))
    positives = weights[:, positive]
    wins: Floats = (positives * (below[:, beaten] + below[:, matched])).sum(1) / 2
    return np.divide(wins, positives.sum(1) * below[:, -1])
