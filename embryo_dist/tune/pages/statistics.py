"""Whether one set of runs beats another, beyond the luck of which patients were scored and of the seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from embryo_dist.evaluation.metrics import metric_draws
from embryo_dist.stats.bootstrap import Estimate, Floats, estimate
from embryo_dist.targets.scores import Scores


@dataclass(frozen=True, eq=False)
class Resampled:
    scores: Scores

    @cached_property
    def draws(self) -> dict[str, Floats]:
        return metric_draws(self.scores)


def lead(pairs: Sequence[tuple[Resampled, Resampled]], metric: str) -> Estimate:
    """The mean of first minus second over `pairs`, one a seed, with a 95% interval.

    The interval is the paired bootstrap's over patients, widened in quadrature by Student's over seeds.
    Seeds may have been scored on different folds.
    """
    if not pairs:
        return Estimate(None, reason="no seed has both runs")
    scores = pairs[0][0].scores
    if not all(_alike(first.scores, second.scores) for first, second in pairs):
        return Estimate(None, reason="they were scored on different embryos or labels")
    differences = np.array([first.draws[metric] - second.draws[metric] for first, second in pairs])
    patients = min(
        (len(set(scores.patients[scores.labels == label])) for label in set(scores.labels)), default=0
    )
    found = estimate(differences.mean(0), patients, "it is undefined in some run")
    if found.value is None or found.interval is None or len(pairs) < 2:
        return found
    by_seed = stdtrit(len(pairs) - 1, 0.975) * differences[:, 0].std(ddof=1) / np.sqrt(len(pairs))
    below, above = np.hypot(np.subtract(found.interval, found.value), by_seed)
    return Estimate(
        found.value, (max(float(found.value - below), -1.0), min(float(found.value + above), 1.0))
    )


def _alike(first: Scores, second: Scores) -> bool:
    same_embryos = list(first.samples["embryo"]) == list(second.samples["embryo"])
    return (
        same_embryos
        and first.target.name == second.target.name
        and np.array_equal(first.labels, second.labels)
    )
