"""Choose a sweep's next trial. It follows from the seed and the trials so far, so nothing needs saving."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from embryo_dist.config.tune import Range, SweepConfig

Values = dict[str, Any]
RANDOM_AT_FIRST = 8
ATTEMPTS = 20


def propose(config: SweepConfig, tried: Sequence[tuple[Values, float | None]]) -> Values:
    """The next point, given each earlier one with its score (None while it runs, or if it failed)."""
    taken = [values for values, _ in tried]
    if config.search != "grid":
        seed = int(np.random.SeedSequence([config.seed, len(tried)]).generate_state(1)[0])
        study, space = _study(config, tried, seed)
        for _ in range(ATTEMPTS):
            drawn = study.ask(space).params
            values = {name: _decode(axis, drawn[name]) for name, axis in config.axes.items()}
            if values not in taken:
                return values
            study.sampler = optuna.samplers.RandomSampler(seed := seed // 2 + 1)
    return next((values for values in _grid(config) if values not in taken), taken[-1] if taken else {})


def _grid(config: SweepConfig) -> list[Values]:
    """In a random order, so that the first few are a fair sample of it."""
    lists = [(axis.low, axis.high) if isinstance(axis, Range) else axis for axis in config.axes.values()]
    points = list(itertools.islice(itertools.product(*lists), 100_000))
    order = np.random.default_rng(config.seed).permutation(len(points))
    return [dict(zip(config.axes, points[index], strict=True)) for index in order]


def _study(
    config: SweepConfig, tried: Sequence[tuple[Values, float | None]], seed: int
) -> tuple[optuna.Study, dict[str, BaseDistribution]]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {name: _distribution(config, name) for name in config.axes}
    if config.search == "random":
        return optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)), space
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_AT_FIRST, seed=seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    study.add_trials(
        optuna.trial.create_trial(params=_encode(config.axes, values), distributions=space, value=score)
        for values, score in tried
        if score is not None
    )
    return study, space


def _distribution(config: SweepConfig, name: str) -> BaseDistribution:
    axis = config.axes[name]
    if not isinstance(axis, Range):
        return CategoricalDistribution(range(len(axis)))
    if isinstance(getattr(config.training({name: axis.low}), name), int):
        return IntDistribution(int(axis.low), int(axis.high), axis.log)
    return FloatDistribution(axis.low, axis.high, axis.log)


def _encode(axes: Mapping[str, Any], values: Values) -> Values:
    return {
        name: values[name] if isinstance(axis, Range) else axis.index(values[name])
        for name, axis in axes.items()
    }


def _decode(axis: Range | tuple[Any, ...], drawn: Any) -> Any:
    if not isinstance(axis, Range):
        return axis[drawn]
    # Three digits are all that a sweep can tell apart, and all that a person wants to type.
    return drawn if isinstance(drawn, int) else min(max(float(f"{drawn:.3g}"), axis.low), axis.high)
