"""A number, such as a diameter or a time. The score and the prediction are both its estimate."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.fitting import Loss
from embryo_dist.targets import ordered
from embryo_dist.targets.columns import BANDS, bands, read_numbers
from embryo_dist.targets.scores import Scores, noun_of
from embryo_dist.targets.target import FEWEST_OF_A_CLASS, Basis, Levels, Target

PENALTIES = np.logspace(-4, 2, 13)
"""Those that leave-one-out cross-validation chooses from, as multiples of the number of features."""


@record
class Numeric(Target):
    kind: str = "numeric"

    titles: ClassVar[dict[str, str]] = ordered.TITLES
    output: ClassVar[str] = "value"

    @property
    def width(self) -> int:
        return 1

    @property
    def meaning(self) -> str:
        return f"the estimate of {self.name}"

    def __str__(self) -> str:
        return f"{self.name} (a number)"

    def labels(self, samples: pd.DataFrame) -> Floats:
        return read_numbers(samples[self.name])

    def tally(self, cells: pd.Series) -> dict[str, int]:
        return {"labelled": int((cells != "").sum())}

    def levels(self, samples: pd.DataFrame) -> Levels:
        return Levels.of(bands(self.labels(samples)), ordered.affinity(BANDS))

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        from sklearn.linear_model import RidgeCV

        ridge = RidgeCV(PENALTIES * inputs.shape[1]).fit(inputs.astype(float), self.labels(samples))
        return ridge.coef_[None], np.array([ridge.intercept_])

    def unit(self, samples: pd.DataFrame) -> float:
        return float(np.std(self.labels(samples))) or 1.0

    def too_few(self, samples: pd.DataFrame) -> str | None:
        labels, fewest = self.labels(samples), 2 * FEWEST_OF_A_CLASS
        labels = labels[~np.isnan(labels)]
        if len(labels) < fewest:
            return f"fewer than {fewest} {noun_of(samples)}s"
        return None if np.ptp(labels) else "one value alone"

    def calibration_loss(self, samples: pd.DataFrame) -> Loss:
        labels, unit = torch.tensor(self.labels(samples)), self.unit(samples)
        return lambda logits: ((logits[:, 0] - labels) / unit).square().mean()

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        return self

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        return self

    def activate(self, logits: Tensor) -> Tensor:
        return logits

    def score(self, outputs: Floats) -> Floats:
        return outputs[:, 0]

    def observed(self, labels: Floats) -> Floats:
        return labels

    def predict(self, outputs: Floats) -> Floats:
        return outputs[:, 0]

    def direction(self, predictions: Floats) -> Floats:
        return np.ones((len(predictions), 1))

    def columns(self, outputs: Floats, predictions: Floats) -> dict[str, Any]:
        return {"score": outputs[:, 0], "prediction": predictions}

    def read_columns(self, table: pd.DataFrame) -> tuple[Floats, Floats]:
        numbers = table["score"].to_numpy(object).astype(float)
        return numbers[:, None], numbers

    def metrics(self, scores: Scores, weights: Floats) -> dict[str, Floats]:
        return ordered.metrics(scores, weights)

    def bases(self, scores: Scores) -> dict[str, Basis]:
        return ordered.bases(scores)

    def baseline(self, labels: Floats) -> tuple[Floats, float]:
        """The median, which has the least mean error."""
        median = float(np.median(labels)) if len(labels) else 0.0
        return np.array([median]), median


TARGET = Numeric
