"""Two classes. The score is the probability of the positive one, and a threshold turns it into a class."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from embryo_dist.config.schema import record
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis


@record
class Binary(Multiclass):
    kind: str = "binary"
    threshold: float = 0.5
    """The score from which the prediction is positive."""
    sensitivity: float | None = None
    """The share of held-out positives that the threshold was set to find, if it was."""

    @property
    def headline(self) -> dict[str, str]:
        *others, brier = self.titles.items()
        return dict([*others, ("npv", "NPV"), brier])

    @property
    def rule(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "call": "positive where its probability is at least the threshold",
        }

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        if sensitivity:
            positives = np.sort(scores.score[scores.labels == 1])
            last = positives[-math.ceil(sensitivity * len(positives) * (1 - 1e-12))]
            # Half way to the next score, so that no rounding of the weights loses the last positive needed.
            below = scores.score[scores.score < last].max(initial=0)
            return replace(self, threshold=float((last + below) / 2), sensitivity=sensitivity)
        # For calibrated scores, the cut that maximises sensitivity plus specificity is the class's share.
        # Searching a small validation split for that cut finds mostly noise.
        return replace(self, threshold=float(scores.labels.mean()))

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        return replace(self, threshold=fmean(member.threshold for member in members))

    def predict(self, outputs: Floats) -> Floats:
        return (outputs[:, 1] >= self.threshold).astype(float)

    def metrics(self, scores: Scores, weights: Floats) -> dict[str, Floats]:
        cleared = scores.predictions == 0
        npv = weights @ (cleared & (scores.labels == 0)) / (weights @ cleared)
        return super().metrics(scores, weights) | {"npv": npv}

    def bases(self, scores: Scores) -> dict[str, Basis]:
        (no, yes), positive, predicted = self.classes, scores.labels == 1, scores.predictions == 1

        def share_of(these: np.ndarray, described: str) -> Basis:
            return Basis(scores.count_patients(these), f"no {scores.noun} is {described}", these.sum())

        return super().bases(scores) | {
            "precision": share_of(predicted, f"predicted {yes}"),
            "npv": share_of(~predicted, f"predicted {no}"),
            "sensitivity": share_of(positive, f"labelled {yes}"),
            "specificity": share_of(~positive, f"labelled {no}"),
            "f1": replace(share_of(positive | predicted, f"labelled or predicted {yes}"), trials=np.inf),
        }


TARGET = Binary
