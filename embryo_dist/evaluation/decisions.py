"""What acting on the probability of the positive class is worth, over all thresholds."""

from typing import Any

import numpy as np

from embryo_dist.evaluation.metrics import draws_of
from embryo_dist.stats.bootstrap import Estimate, Floats, estimate, estimate_share, tabulate
from embryo_dist.targets.scores import Scores

THRESHOLDS = np.arange(2, 100, 2) / 100


def average_precision(scores: Scores) -> Estimate:
    positive = scores.observed == 1
    draws = draws_of(scores, lambda weights: {"mean": weighted_precision(positive, scores.score, weights)})
    none = f"no {scores.noun} is labelled {scores.target.positive}"
    return estimate_share(draws["mean"], scores.count_patients(positive), none)


def weighted_precision(positive: np.ndarray, score: Floats, weights: Floats) -> Floats:
    """The mean, over the positives, of the precision with the threshold at each one's score."""
    order = np.argsort(-score)
    last = np.searchsorted(-score[order], -score[positive], "right") - 1
    hits, claimed = (each[:, order].cumsum(1)[:, last] for each in (weights * positive, weights))
    positives = weights[:, positive]
    return np.divide((positives * hits / np.where(claimed, claimed, 1)).sum(1), positives.sum(1))


def decision_curve(scores: Scores) -> list[dict[str, Any]]:
    """The net benefit of Vickers and Elkin at each threshold: of the model, and of what could replace it."""
    if not len(scores):
        return []
    policies = {"model": scores.score, "treat_all": np.ones(len(scores))}
    if "covariates" in scores.ablations:
        policies["covariates"] = scores.ablations["covariates"]
    # [samples, thresholds]: a false positive costs the odds of the threshold.
    worth = np.where(scores.observed[:, None] == 1, 1, -THRESHOLDS / (1 - THRESHOLDS))
    gains = {name: worth * (score[:, None] >= THRESHOLDS) for name, score in policies.items()}
    draws = draws_of(
        scores,
        lambda weights: {name: weights @ gain / weights.sum(1)[:, None] for name, gain in gains.items()},
    )
    patients = scores.count_patients()
    return [
        {"threshold": threshold, "treat_none": 0.0}
        | tabulate({name: estimate(each[:, index], patients, "") for name, each in draws.items()})
        for index, threshold in enumerate(THRESHOLDS.tolist())
    ]
