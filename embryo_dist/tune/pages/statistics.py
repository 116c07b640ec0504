"""Whether one set of runs beats another, beyond the luck of which patients were scored and of the seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from embryo_dist.evaluation.metrics import estimates, measure, metric_draws
from embryo_dist.stats.bootstrap import Estimate, Floats, estimate, tabulate
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis
from embryo_dist.tune.pages.formatting import METRICS

MEAN = "mean_score"


@dataclass(frozen=True, eq=False)
class Resampled:
    each: Sequence[Scores]
    """A run's, for each of its targets."""
    as_ranked: bool = False
    """Whether the mean leaves out the targets that have too few labels, as a trial's score does."""

    @cached_property
    def scores(self) -> Scores:
        """Of the first target."""
        return self.each[0].labelled()

    @property
    def task(self) -> str:
        return ", ".join(scores.target.name for scores in self.each)

    @property
    def metric(self) -> str:
        """The one that runs are ranked by."""
        return self.scores.target.metric if len(self.each) == 1 else MEAN

    @property
    def titles(self) -> dict[str, str]:
        """The metrics that tables show. Of several targets: the first of each, and their mean."""
        first, *others = targets = [scores.target for scores in self.each]
        if others:
            return {
                f"{one.name}_{one.metric}": f"{one.name}: {one.titles[one.metric]}" for one in targets
            } | {MEAN: "Mean"}
        return {name: first.titles[name] for name in METRICS} if first.positive else first.headline

    @cached_property
    def draws(self) -> dict[str, Floats]:
        if len(self.each) == 1:
            return metric_draws(self.scores)
        firsts = [metric_draws(one.labelled(), one.patients)[one.target.metric] for one in self.each]
        defined = {one: draws for one, draws in zip(self.each, firsts, strict=True) if not np.isnan(draws[0])}
        steady = [draws for one, draws in defined.items() if not one.target.too_few(one.samples)]
        counted = (self.as_ranked and steady) or list(defined.values()) or firsts
        return dict(zip(self.titles, [*firsts, np.mean(counted, 0)], strict=True))

    def measure(self) -> dict[str, Any]:
        """As results.json would hold `titles`."""
        bases = dict.fromkeys(self.titles, Basis(self.scores.count_rarer(), "it is undefined here", np.inf))
        return measure(self.scores) | (tabulate(estimates(self.draws, bases)) if len(self.each) > 1 else {})


def lead(pairs: Sequence[tuple[Resampled, Resampled]], metric: str) -> Estimate:
    """The mean of first minus second over `pairs`, one a seed, with a 95% interval.

    The interval is the paired bootstrap's over patients, widened in quadrature by Student's over seeds.
    Seeds may have been scored on different folds.
    """
    if not pairs:
        return Estimate(None, reason="no seed has both runs")
    scores = pairs[0][0].scores
    if not all(
        first.task == second.task and all(map(_alike, first.each, second.each)) for first, second in pairs
    ):
        return Estimate(None, reason="they were scored on different embryos or labels")
    if metric not in pairs[0][0].draws or metric not in pairs[0][1].draws:
        return Estimate(None, reason="it does not apply to both")
    differences = np.array([first.draws[metric] - second.draws[metric] for first, second in pairs])
    found = estimate(differences.mean(0), scores.count_rarer(), "it is undefined in some run")
    if found.value is None or found.interval is None or len(pairs) < 2:
        return found
    by_seed = stdtrit(len(pairs) - 1, 0.975) * differences[:, 0].std(ddof=1) / np.sqrt(len(pairs))
    below, above = np.hypot(np.subtract(found.interval, found.value), by_seed)
    limit = {"mae": np.inf, "kappa": 2.0}.get(metric, 1.0)  # The others are shares.
    return Estimate(
        found.value, (max(float(found.value - below), -limit), min(float(found.value + above), limit))
    )


def _alike(first: Scores, second: Scores) -> bool:
    first, second = first.labelled(), second.labelled()
    same_embryos = list(first.samples["embryo"]) == list(second.samples["embryo"])
    return same_embryos and np.array_equal(first.labels, second.labels)
