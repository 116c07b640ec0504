"""Choose a sweep's next trial. It follows from the seed and the trials so far, so nothing needs saving."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from scipy.stats import qmc

from embryo_dist.config.sweep import Range, SweepConfig

Values = dict[str, Any]
Tried = Sequence[tuple[Values, float | None]]
"""Each earlier point with its score, which is None while it runs or if it failed."""

SPREAD_AT_FIRST = 8
"""Until Optuna has this many scores to go on, trials are spread evenly: random ones clump."""
MOST_DRAWS = 100_000


def propose(config: SweepConfig, tried: Tried) -> Values:
    taken = {repr(values) for values, _ in tried}
    candidates = _grid(config) if config.search == "grid" else _drawn(config, tried)
    for values in itertools.islice(candidates, MOST_DRAWS):
        if repr(values) not in taken:
            break
    return values


def _grid(config: SweepConfig) -> Iterator[Values]:
    """In a random order, so that the first few are a fair sample of it."""
    points = list(itertools.product(*(axis for axis in config.axes.values() if not isinstance(axis, Range))))
    for index in np.random.default_rng(config.seed).permutation(len(points)):
        yield dict(zip(config.axes, points[index], strict=True))


def _drawn(config: SweepConfig, tried: Tried) -> Iterator[Values]:
    """The first choice, and then random points in case that has been tried."""
    random = np.random.default_rng([config.seed, len(tried)])
    scored = [(values, score) for values, score in tried if score is not None]
    if config.search == "optuna" and len(scored) >= SPREAD_AT_FIRST:
        yield _promising(config, scored, int(random.integers(2**31)))
    elif config.search == "optuna" and config.axes:
        points = qmc.Sobol(len(config.axes), seed=config.seed).random_base2(len(tried).bit_length())
        yield _at(config, points[len(tried)])
    while True:
        yield _at(config, random.random(len(config.axes)))


def _at(config: SweepConfig, shares: Sequence[float] | np.ndarray) -> Values:
    """The point that lies these `shares` of the way along each axis."""
    values = {}
    for (name, axis), share in zip(config.axes.items(), shares, strict=True):
        if not isinstance(axis, Range):
            values[name] = axis[int(share * len(axis))]
        elif axis.log:
            values[name] = _tidy(axis, axis.low * (axis.high / axis.low) ** share)
        else:
            values[name] = _tidy(axis, axis.low + (axis.high - axis.low) * share)
    return values


def _promising(config: SweepConfig, scored: Tried, seed: int) -> Values:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = config.axes.items()
    space: dict[str, BaseDistribution] = {
        name: FloatDistribution(axis.low, axis.high, axis.log)
        if isinstance(axis, Range)
        else CategoricalDistribution(range(len(axis)))
        for name, axis in axes
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for values, score in scored:
        point = {
            name: values[name] if isinstance(axis, Range) else axis.index(values[name]) for name, axis in axes
        }
        study.add_trial(optuna.trial.create_trial(params=point, distributions=space, value=score))
    point = study.ask(space).params
    return {
        name: _tidy(axis, point[name]) if isinstance(axis, Range) else axis[point[name]]
        for name, axis in axes
    }


def _tidy(axis: Range, value: float) -> float:
    """Three digits are all that a sweep can tell apart, and all that a person wants to type."""
    return round(value) if isinstance(axis.low, int) else min(max(float(f"{value:.3g}"), axis.low), axis.high)
