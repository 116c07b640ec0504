"""Grades on an ordered scale, worst first. The score is the expected grade."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.fitting import fit_linear
from embryo_dist.targets import ordered
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.scores import Scores, noun_of
from embryo_dist.targets.target import FEWEST_OF_A_CLASS, FREEDOM, Basis, Levels


@record
class Ordinal(Multiclass):
    kind: str = "ordinal"
    cuts: tuple[float, ...] = ()
    """The scores above which the prediction is the next grade. Without them, it is the nearest grade."""

    usual_scale: ClassVar[float] = 1
    titles: ClassVar[dict[str, str]] = ordered.TITLES | Multiclass.titles

    @property
    def headline(self) -> dict[str, str]:
        return ordered.TITLES

    @property
    def positive(self) -> None:
        return None

    @property
    def values(self) -> Floats:
        """What each grade counts as: its own number if the grades are numbers that rise, else 0, 1, 2..."""
        numbers = np.asarray(pd.to_numeric(pd.Series(self.classes), errors="coerce"), float)
        return numbers if (np.diff(numbers) > 0).all() else np.arange(self.width, dtype=float)

    @property
    def meaning(self) -> str:
        scale = zip(self.classes, self.values, strict=True)
        steps = (name if name == f"{value:g}" else f"{name} = {value:g}" for name, value in scale)
        return f"the expected grade of {self.name} (worst to best: {', '.join(steps)})"

    @property
    def rule(self) -> dict[str, Any]:
        return {"grades": self.values.tolist(), "cuts": self._cuts.tolist()} | {
            "call": "the class numbered by how many cuts lie below the expected grade"
        }

    @property
    def _cuts(self) -> Floats:
        return np.array(self.cuts or (self.values[:-1] + self.values[1:]) / 2)

    def __str__(self) -> str:
        return f"{self.name} ({' < '.join(self.classes)})"

    def levels(self, samples: pd.DataFrame) -> Levels:
        return replace(super().levels(samples), affinity=ordered.affinity(self.width))

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        """Adjacent-category logistic regression: one direction gives the odds of each grade over the last."""
        labels = torch.from_numpy(self.labels(samples)).long()
        steps = torch.arange(self.width, dtype=torch.float64) - (self.width - 1) / 2

        def loss(projected: Tensor, bias: Tensor) -> Tensor:
            return F.cross_entropy(projected[:, None] * steps + bias, labels, reduction="sum")

        weight, bias = fit_linear(inputs, loss, biases=self.width, variance=FREEDOM / inputs.shape[1])
        return np.outer(steps.numpy(), weight), bias

    def too_few(self, samples: pd.DataFrame) -> str | None:
        below = self.counts(self.labels(samples)).cumsum()
        enough = np.minimum(below, below[-1] - below).max() >= FEWEST_OF_A_CLASS
        return (
            None
            if enough
            else f"fewer than {FEWEST_OF_A_CLASS} {noun_of(samples)}s of better or of worse grades"
        )

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        """Each grade is predicted as often as it occurs. The nearest grade would seldom be an extreme one."""
        shares = self.counts(scores.labels).cumsum()[:-1] / len(scores)
        cuts = np.select([shares == 0, shares == 1], self.values[[0, -1]], np.quantile(scores.score, shares))
        return replace(self, cuts=tuple(cuts))

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        return replace(self, cuts=tuple(np.mean([member._cuts for member in members], 0)))

    def score(self, outputs: Floats) -> Floats:
        return outputs @ self.values

    def observed(self, labels: Floats) -> Floats:
        return self.values[labels.astype(int)]

    def predict(self, outputs: Floats) -> Floats:
        return np.searchsorted(self._cuts, self.score(outputs)).astype(float)

    def direction(self, predictions: Floats) -> Floats:
        """Towards the end of the scale that is nearer to the prediction."""
        middle = (self.width - 1) / 2
        return np.outer(np.where(predictions >= middle, 1.0, -1.0), np.arange(self.width) - middle)

    def metrics(self, scores: Scores, weights: Floats) -> dict[str, Floats]:
        return ordered.metrics(scores, weights) | super().metrics(scores, weights)

    def bases(self, scores: Scores) -> dict[str, Basis]:
        """Percentiles would call a few embryos that are all graded rightly a certainty."""
        bases = super().bases(scores) | ordered.bases(scores)
        bounded = {"kappa": (-1, 1), "mae": (0, self.width - 1)}
        return bases | {name: replace(bases[name], trials=np.inf, bounds=bounded[name]) for name in bounded}


TARGET = Ordinal
