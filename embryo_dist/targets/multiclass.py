"""Classes with no order. The score is the probability of one of them, the positive class."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.errors import UserError
from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.stats.concordance import weighted_auc
from embryo_dist.stats.fitting import Loss
from embryo_dist.targets.scores import Scores, noun_of
from embryo_dist.targets.target import FEWEST_OF_A_CLASS, FREEDOM, Basis, Levels, Target


@record
class Multiclass(Target):
    kind: str = "multiclass"
    prevalence: tuple[float, ...] = ()
    """Each class's share of validation. The prediction is the class that is most above its share."""

    usual_scale: ClassVar[float] = 0.3
    """Many features part the training classes too well, most of all if the encoder has memorised them."""
    titles: ClassVar[dict[str, str]] = {
        "auc": "AUC",
        "accuracy": "Accuracy",
        "precision": "Precision",
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
        "f1": "F1",
        "brier": "Brier score",
    }

    @property
    def positive(self) -> str | None:
        return self.classes[-1]

    @property
    def meaning(self) -> str:
        return (
            f"the probability that {self.name} is {self.classes[-1]} (not {' or '.join(self.classes[:-1])})"
        )

    @property
    def rule(self) -> dict[str, Any]:
        shares = self.with_mean_rule([self]).prevalence
        return {"prevalence": shares, "call": "the class with the highest probability / prevalence"}

    def levels(self, samples: pd.DataFrame) -> Levels:
        return Levels.of(self.labels(samples), np.eye(self.width))

    def labels(self, samples: pd.DataFrame) -> Floats:
        cells = samples[self.name]
        if unknown := set(cells) - {"", *self.classes}:
            raise UserError(
                f"Column {self.name} has the class {min(unknown)}, which is not among the training "
                f"classes ({', '.join(self.classes)}): map it to one of them when building the shards, "
                "or leave it out with --where."
            )
        return np.asarray(cells.map({name: index for index, name in enumerate(self.classes)}), float)

    @property
    def _lists_classes(self) -> bool:
        """Whether each class's probability needs a column, or the score gives both."""
        return self.width > 2 or self.positive is None

    def counts(self, labels: Floats) -> Indices:
        return np.bincount(labels[~np.isnan(labels)].astype(int), minlength=self.width)

    def one_hot(self, labels: Floats) -> Floats:
        return np.eye(self.width)[labels.astype(int)]

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        """A class-balanced, regularised logistic regression."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        regression = LogisticRegression(C=FREEDOM / inputs.shape[1], class_weight="balanced", max_iter=1000)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit(inputs, self.labels(samples))
        weight, bias = regression.coef_, regression.intercept_
        if len(weight) == 1:  # Two classes are fitted as one difference of logits.
            return np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2
        return weight, bias

    def too_few(self, samples: pd.DataFrame) -> str | None:
        enough = self.counts(self.labels(samples)).min() >= FEWEST_OF_A_CLASS
        return None if enough else f"fewer than {FEWEST_OF_A_CLASS} {noun_of(samples)}s of a class"

    def calibration_loss(self, samples: pd.DataFrame) -> Loss:
        """Platt's targets stop short of 0 and 1, so that a separable split does not give certainty."""
        labels = self.labels(samples)
        doubt = (1 / (self.counts(labels) + 2))[labels.astype(int), None]
        targets = torch.from_numpy(np.where(self.one_hot(labels), 1 - doubt, doubt / (self.width - 1)))
        return lambda logits: F.cross_entropy(logits, targets)

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        return replace(self, prevalence=tuple(self.counts(scores.labels) / len(scores)))

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        even = (1 / self.width,) * self.width
        return replace(self, prevalence=tuple(np.mean([each.prevalence or even for each in members], 0)))

    def activate(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def score(self, outputs: Floats) -> Floats:
        return outputs[:, -1]

    def observed(self, labels: Floats) -> Floats:
        return np.equal(labels, self.width - 1).astype(float)

    def predict(self, outputs: Floats) -> Floats:
        """The likeliest class would nearly always be the commonest."""
        return np.asarray((outputs / (self.prevalence or 1)).argmax(1), float)

    def direction(self, predictions: Floats) -> Floats:
        return self.one_hot(predictions) - 1 / self.width

    def columns(self, outputs: Floats, predictions: Floats) -> dict[str, Any]:
        each = {f"p_{name}": outputs[:, index] for index, name in enumerate(self.classes)}
        names = np.array(self.classes, object)[predictions.astype(int)]
        return {"score": self.score(outputs), "prediction": names, **(each if self._lists_classes else {})}

    def read_columns(self, table: pd.DataFrame) -> tuple[Floats, Floats]:
        if not self._lists_classes:
            outputs = np.outer(table["score"].to_numpy(object).astype(float), [-1, 1]) + np.array([1, 0])
        else:
            outputs = table[[f"p_{name}" for name in self.classes]].to_numpy(object).astype(float)
        return outputs, pd.Index(self.classes).get_indexer(table["prediction"]).astype(float)

    def metrics(self, scores: Scores, weights: Floats) -> dict[str, Floats]:
        """With two classes, the positive one's metrics; with more, the mean over the classes present."""
        truth, predicted = self.one_hot(scores.labels), self.one_hot(scores.predictions)
        total, counted = weights.sum(1, keepdims=True), slice(1 if self.width == 2 else 0, None)
        # Each [draws, classes]
        real, claimed, hits = weights @ truth, weights @ predicted, weights @ (truth * predicted)
        by_class = {
            "precision": hits / claimed if self.width == 2 else hits / claimed.clip(min=1),
            "sensitivity": hits / real,
            "specificity": (total - real - claimed + hits) / (total - real),
            "f1": 2 * hits / (real + claimed),
        }
        areas = np.column_stack([
            weighted_auc(scores.labels == index, scores.outputs[:, index], weights)
            for index in range(self.width)[counted]
        ])  # fmt: skip
        return {
            "auc": _mean(areas, ~np.isnan(areas)),
            "accuracy": hits.sum(1) / total[:, 0],
            **{
                name: each[:, 1] if self.width == 2 else _mean(each, real > 0)
                for name, each in by_class.items()
            },
            "brier": weights @ np.square(scores.outputs - truth)[:, counted].sum(1) / total[:, 0],
        }

    def bases(self, scores: Scores) -> dict[str, Basis]:
        rarest = min(scores.count_patients(scores.labels == label) for label in np.unique(scores.labels))
        return dict.fromkeys(self.titles, Basis(rarest, f"all {scores.noun}s are of one class", np.inf)) | {
            "accuracy": Basis(scores.count_patients(), "", len(scores)),
            "brier": Basis(scores.count_patients(), ""),
        }

    def baseline(self, labels: Floats) -> tuple[Floats, float]:
        counts = self.counts(labels)
        return counts / max(len(labels), 1), float(counts.argmax())


def _mean(by_class: Floats, counted: np.ndarray) -> Floats:
    return np.divide(np.where(counted, by_class, 0).sum(1), counted.sum(1))


TARGET = Multiclass
