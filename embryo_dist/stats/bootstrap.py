"""95% intervals from a bootstrap over patients: the embryos of one patient are not independent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Its parts load when first used, and `predict` uses none.
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

Statistic = Callable[[Floats], Mapping[str, Floats]]
"""Given how often each row counts, [draws, rows], some named figures, [draws] each: NaN where undefined."""

RESAMPLES = 2000
WEIGHTS_AT_ONCE = 2_000_000
TOO_FEW = "no interval: it rests on one patient"


@dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: tuple[float, float] | None = None
    reason: str | None = None
    """Why the value, or else the interval, is missing."""


def resample(
    patients: ArrayLike, statistic: Statistic, everyone: ArrayLike | None = None, halved: bool = False
) -> dict[str, Floats]:
    """Each figure on the rows as they are (draw 0), and then on each resample of their patients.

    Equal `patients` give equal resamples, so the difference between two results is a paired one. So do
    different ones that are all drawn from among `everyone`. `halved` resamples have twice the variance.
    """
    names = pd.Index(np.asarray(patients if everyone is None else everyone)).unique().sort_values()
    owner, count = names.get_indexer(np.asarray(patients)), len(names)
    random, size = np.random.default_rng(0), (count + 1) // 2 if halved else count
    at_once = max(1, WEIGHTS_AT_ONCE // max(len(owner), count, 1))
    with np.errstate(invalid="ignore", divide="ignore"):
        parts = [statistic(np.ones((1, len(owner))))]
        for start in range(0, RESAMPLES if count else 0, at_once):
            draws = min(at_once, RESAMPLES - start)
            picks = random.integers(count, size=(draws, size)) + count * np.arange(draws)[:, None]
            times = np.bincount(picks.ravel(), minlength=draws * count).reshape(draws, count)
            parts.append(statistic(times.astype(float)[:, owner]))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def mean_draws(patients: ArrayLike, values: ArrayLike) -> Floats:
    """The mean of `values`, as `resample` gives a figure."""
    each = np.asarray(values, float)
    return resample(patients, lambda weights: {"mean": weights @ each / weights.sum(1)})["mean"]


def estimate(draws: Floats, patients: int, undefined: str) -> Estimate:
    """A figure with its percentile interval, widened as Student's t is for few `patients`."""
    if np.isnan(draws[0]):
        return Estimate(None, reason=undefined)
    if patients < 2:
        return Estimate(float(draws[0]), reason=TOO_FEW)
    tail = scipy.special.ndtr(-_reach(patients))
    low, high = np.nanquantile(draws[1:], [tail, 1 - tail])
    return Estimate(float(draws[0]), (float(low), float(high)))


def estimate_share(draws: Floats, patients: int, undefined: str, trials: float = np.inf) -> Estimate:
    """A figure in 0..1 with an exact binomial interval, at the sample size that its variance implies.

    Percentiles would be too narrow near 1, and would call ten right answers out of ten a certainty.
    A share of so many `trials` is never taken to be surer than if they were independent.
    """
    plain = estimate(draws, patients, undefined)
    if plain.interval is None:
        return plain
    share, variance = float(draws[0]), np.nanvar(draws[1:])
    size: float = patients
    if variance > 1e-15 and 0 < share < 1:
        size = min(
            trials, share * (1 - share) / variance * (scipy.special.ndtri(0.975) / _reach(patients)) ** 2
        )
    hits, misses = share * size, (1 - share) * size
    low = scipy.special.betaincinv(hits, misses + 1, 0.025) if share > 0 else 0
    high = scipy.special.betaincinv(hits + 1, misses, 0.975) if share < 1 else 1
    return Estimate(share, (float(low), float(high)))


def tabulate(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """As results.json holds figures: plain numbers, with `intervals` and `reasons` beside them."""
    return {
        **{name: found.value for name, found in estimates.items()},
        "intervals": {name: found.interval and list(found.interval) for name, found in estimates.items()},
        "reasons": {name: found.reason for name, found in estimates.items() if found.reason},
    }


def _reach(patients: int) -> float:
    """How many bootstrap standard errors a 95% interval reaches each way."""
    return float(scipy.special.stdtrit(patients - 1, 0.975) * np.sqrt(patients / (patients - 1)))
