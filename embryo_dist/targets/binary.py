"""Two classes. The score is the probability of the positive one, and a threshold turns it into a class."""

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

    @property
    def rule(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "call": "positive where its probability is at least the threshold",
        }

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        if sensitivity:  # The highest threshold that reaches it.
            lowest = np.quantile(-scores.score[scores.labels == 1], sensitivity, method="inverted_cdf")
            return replace(self, threshold=float(-lowest))
        # For calibrated scores, the cut that maximises sensitivity plus specificity is the class's share.
        # Searching a small validation split for that cut finds mostly noise.
        return replace(self, threshold=float(scores.labels.mean()))

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        return replace(self, threshold=fmean(member.threshold for member in members))

    def predict(self, outputs: Floats) -> Floats:
        return (outputs[:, 1] >= self.threshold).astype(float)

    def bases(self, scores: Scores) -> dict[str, Basis]:
        (no, yes), positive, predicted = self.classes, scores.labels == 1, scores.predictions == 1

        def share_of(these: np.ndarray, described: str) -> Basis:
            return Basis(scores.count_patients(these), f"no {scores.noun} is {described}", these.sum())

        return super().bases(scores) | {
            "precision": share_of(predicted, f"predicted {yes}"),
            "sensitivity": share_of(positive, f"labelled {yes}"),
            "specificity": share_of(~positive, f"labelled {no}"),
            "f1": replace(share_of(positive | predicted, f"labelled or predicted {yes}"), trials=np.inf),
        }


TARGET = Binary
