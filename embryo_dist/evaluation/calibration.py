"""Whether scores mean what they say: calibration in the large, its slope and intercept, and reliability."""

from typing import Any

import numpy as np
import scipy

from embryo_dist.evaluation.metrics import draws_of, estimates
from embryo_dist.stats.bootstrap import Estimate, Floats, estimate, mean_draws
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis

LEAST_PROBABILITY = 1e-12
MOST_STEPS, TOLERANCE = 200, 1e-4
"""Newton's method converges quadratically, so what is left after so small a step is about its square."""
UNBOUNDED = 1e100
"""Stands for an infinite slope, as quantiles cannot be taken of infinities."""


def calibration(scores: Scores) -> dict[str, Estimate]:
    """The mean score minus the mean label, and the slope and the intercept.

    The slope is that of the labels on the scores, and the intercept is fitted with the slope held at 1.
    For a probability both are logistic regressions on its log-odds, and otherwise they are linear ones.
    """
    everyone = scores.count_patients()
    errors = scores.score - scores.observed
    excess = draws_of(scores, lambda weights: {"mean": weights @ errors / weights.sum(1)})["mean"]
    found = {"overestimate": estimate(excess, everyone, "there are no labels")}
    if len(np.unique(scores.observed)) < 2:
        alike = Estimate(None, reason=f"no two {scores.noun}s differ in their labels")
        return found | dict.fromkeys(("calibration_slope", "calibration_intercept"), alike)
    line, patients = (
        (logistic_line, scores.count_rarer()) if scores.target.positive else (straight_line, everyone)
    )
    draws = draws_of(scores, lambda weights: line(scores.observed, scores.score, weights))
    return found | {f"calibration_{name}": _bounded(each, patients) for name, each in draws.items()}


def _bounded(draws: Floats, patients: int) -> Estimate:
    if np.isinf(draws[0]):
        return Estimate(None, reason="the scores separate the classes fully, so the slope has no bound")
    found = estimate(draws.clip(-UNBOUNDED, UNBOUNDED), patients, "all scores are equal")
    if found.interval and np.abs(found.interval).max() > np.sqrt(UNBOUNDED):
        return Estimate(found.value, reason="no interval: in many resamples the slope has no bound")
    return found


def straight_line(observed: Floats, score: Floats, weights: Floats) -> dict[str, Floats]:
    shares = weights / weights.sum(1, keepdims=True)
    x, y = score - score.mean(), observed - observed.mean()
    variance, covariance = shares @ x**2 - (shares @ x) ** 2, shares @ (x * y) - (shares @ x) * (shares @ y)
    return {
        "slope": np.where(variance > 1e-12 * (shares @ x**2), covariance / variance, np.nan),
        "intercept": shares @ (observed - score),
    }


def logistic_line(observed: Floats, score: Floats, weights: Floats) -> dict[str, Floats]:
    """For each row of `weights`. The slope is infinite where a cut of the scores separates the classes."""
    odds = scipy.special.logit(score.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))
    (least_no, most_no), (least_yes, most_yes) = (
        _span(odds[observed == label], weights[:, observed == label]) for label in (0, 1)
    )
    both, rising, falling = np.isfinite(least_no + least_yes), most_no <= least_yes, most_yes <= least_no
    slope = np.select([~both | (rising & falling), rising, falling], [np.nan, np.inf, -np.inf])
    intercept, finite, ones = np.full(len(weights), np.nan), np.isfinite(slope), np.ones((len(odds), 1))
    slope[finite] = _newton(np.c_[ones, odds - odds.mean()], 0 * odds, observed, weights[finite])[:, 1]
    intercept[both] = _newton(ones, odds, observed, weights[both])[:, 0]
    return {"slope": slope, "intercept": intercept}


def _span(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    each, drawn = np.broadcast_to(values, weights.shape), weights > 0
    return each.min(1, where=drawn, initial=np.inf), each.max(1, where=drawn, initial=-np.inf)


def _newton(inputs: Floats, offset: Floats, observed: Floats, weights: Floats) -> Floats:
    """The coefficients [draws, inputs] of a logistic regression for each row of `weights`, all at once."""
    width, active = inputs.shape[1], np.arange(len(weights))
    found = np.zeros((len(weights), width))
    if len(weights) > 1:  # The resamples lie close around their mean.
        found += _newton(inputs, offset, observed, weights.mean(0, keepdims=True))
    products = (inputs[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)
    for _ in range(MOST_STEPS):
        if not len(active):
            break
        chance, counts = scipy.special.expit(found[active] @ inputs.T + offset), weights[active]
        hessian = (counts * chance * (1 - chance) @ products).reshape(-1, width, width)
        gradient = counts * (observed - chance) @ inputs
        step = np.linalg.solve(hessian + 1e-12 * np.eye(width), gradient[..., None])[..., 0]
        # A step that would move some log-odds by `reach` cannot overshoot once it is cut to log(1 + reach).
        reach = (np.abs(step) @ np.abs(inputs).max(0)).clip(min=1e-300)
        found[active] += step * (np.log1p(reach) / reach)[:, None]
        active = active[reach > TOLERANCE]
    return found


def reliability(scores: Scores) -> list[dict[str, Any]]:
    """The mean score and the share of positives, or the mean label, in up to ten bins of equal size."""
    found = []
    for rows in np.array_split(np.argsort(scores.score), np.clip(len(scores) // 10, 2, 10)):
        if len(part := scores.take(rows)):
            draws = mean_draws(part.patients, part.observed)
            basis = Basis(part.count_patients(), "", len(part) if part.target.positive else None)
            share = estimates({"mean": draws}, {"mean": basis})["mean"]
            found.append({
                "score": part.score.mean().item(),
                "observed": share.value,
                "interval": share.interval and list(share.interval),
                "embryos": len(part),
            })  # fmt: skip
    return found
