"""How well the folds of a cross-validation rank, apart from the offsets between their scores."""

from typing import Any

import numpy as np

from embryo_dist.evaluation.metrics import draws_of
from embryo_dist.stats.bootstrap import Floats, estimate_share, tabulate
from embryo_dist.stats.concordance import concordance
from embryo_dist.targets.scores import Scores


def within_folds(scores: Scores) -> dict[str, Any]:
    """The mean of the folds' own AUC or concordance, each weighted by its size.

    The pooled figure also sets one fold's samples against another's. A fold of good embryos leaves a model
    that expects poor ones, so those pairs run backwards, most of all between clinics.
    """
    observed, score = scores.observed, scores.score
    members = scores.samples.groupby("fold_", observed=True).indices.values()
    folds = [rows for rows in members if np.ptp(observed[rows])]

    def mean(weights: Floats) -> dict[str, Floats]:
        total, size = np.zeros((2, len(weights)))
        for rows in folds:
            own = concordance(observed[rows], score[rows], weights[:, rows])
            total += len(rows) * np.nan_to_num(own)
            size += len(rows) * ~np.isnan(own)
        return {"mean": total / size}

    draws = draws_of(scores, mean)["mean"]
    return tabulate({"mean": estimate_share(draws, scores.count_rarer(), "no fold has two different labels")})
