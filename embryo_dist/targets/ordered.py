"""What grades and numbers have in common: some labels are nearer to one another than others."""

import numpy as np

from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.concordance import concordance, quadratic_kappa
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis

TITLES = {
    "concordance": "Concordance",
    "kappa": "Quadratic kappa",
    "mae": "Mean error",
    "within_one": "Within one",
}


def affinity(levels: int) -> Floats:
    """1 for equal levels, falling to 0 for the best against the worst."""
    steps = np.arange(levels)
    return np.square(1 - np.abs(steps[:, None] - steps) / max(levels - 1, 1))


def metrics(scores: Scores, weights: Floats) -> dict[str, Floats]:
    """Concordance is of the score, and the others are of the prediction."""
    errors, total = np.abs(scores.predictions - scores.labels), weights.sum(1)
    return {
        "concordance": concordance(scores.labels, scores.score, weights),
        "kappa": quadratic_kappa(scores.labels, scores.predictions, weights),
        "mae": weights @ errors / total,
        "within_one": weights @ (errors <= 1) / total,
    }


def bases(scores: Scores) -> dict[str, Basis]:
    alike, everyone = f"all {scores.noun}s have one label", scores.count_patients()
    return {
        "concordance": Basis(scores.count_rarer(), alike, np.inf),
        "kappa": Basis(everyone, alike),
        "mae": Basis(everyone, ""),
        "within_one": Basis(everyone, "", len(scores)),
    }
