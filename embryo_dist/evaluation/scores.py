"""What a model said about some labelled samples, and predictions.csv, which keeps it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from embryo_dist.data.task import Task
from embryo_dist.errors import UserError
from embryo_dist.models.saved import Card, Model, load_card
from embryo_dist.runs import Run
from embryo_dist.tables import read_table

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

IDENTIFIERS = ("embryo", "patient", "cycle", "slide")


@dataclass(frozen=True, eq=False)
class Scores:
    card: Card
    samples: pd.DataFrame
    """A row for each: `embryo`, `patient`, and whatever else is known."""
    labels: Indices
    probabilities: Floats
    """[samples, classes]"""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def score(self) -> Floats:
        return self.probabilities[:, -1]

    @property
    def positive(self) -> NDArray[np.bool_]:
        return np.equal(self.labels, len(self.card.classes) - 1)

    @property
    def calls(self) -> Indices:
        return call(self.card, self.probabilities)

    @property
    def patients(self) -> NDArray[Any]:
        return np.asarray(self.samples["patient"])

    def take(self, chosen: NDArray[Any]) -> Self:
        """Some of the samples, by position or by mask."""
        return replace(
            self,
            samples=self.samples.iloc[chosen],
            labels=self.labels[chosen],
            probabilities=self.probabilities[chosen],
        )

    def table(self, split: str) -> pd.DataFrame:
        """These samples' rows of predictions.csv."""
        named = self.samples[[name for name in IDENTIFIERS if name in self.samples]]
        labels = np.array(self.card.classes, object)[self.labels]
        table = named.assign(split=split, label=labels, **score_columns(self.card, self.probabilities))
        return table.assign(digest=self.samples["digest"]) if "digest" in self.samples else table


def cycles(samples: pd.DataFrame) -> Indices:
    """A number for each sample's cycle, or for its patient where no cycle is given."""
    # Clinics number each patient's cycles from 1.
    keys = [name for name in ("patient", "cycle") if name in samples]
    return np.asarray(samples.groupby(keys).ngroup())


def call(card: Card, probabilities: Floats) -> Indices:
    """The class that each sample is called. The likeliest would nearly always be the commonest."""
    if len(card.classes) == 2:
        return (probabilities[:, 1] >= card.threshold).astype(np.int64)
    calls: Indices = (probabilities / (card.prevalence or 1)).argmax(1)
    return calls


def score_columns(card: Card, probabilities: Floats) -> dict[str, NDArray[Any]]:
    """`score`, `prediction` and, with more than two classes, each one's probability."""
    each = {f"p_{name}": probabilities[:, index] for index, name in enumerate(card.classes)}
    return {
        "score": probabilities[:, -1],
        "prediction": np.array(card.classes, object)[call(card, probabilities)],
        **(each if len(each) > 2 else {}),
    }


@torch.no_grad()
def logits(model: Model, features: Tensor) -> Tensor:
    """The classifier's output, in float64 on the CPU so that sure scores do not all round to 1."""
    weight, bias = (parameter.cpu().double() for parameter in model.classifier.parameters())
    found = features.cpu().double() @ weight.T + bias
    if not found.isfinite().all():
        raise UserError("The model's scores are not finite: train it again with a lower --lr.")
    return found


def score_rows(model: Model, task: Task, rows: Indices, features: Tensor) -> Scores:
    probabilities = logits(model, features).softmax(1).numpy()
    return Scores(model.card, task.shards.samples.iloc[rows], task.labels(rows), probabilities)


def read_scores(run: Run, split: str) -> Scores:
    """A finished run's `val` or `test` scores, from its predictions.csv."""
    table = read_table(run.predictions_file)
    return scores_in(load_card(run.model_file), table[table["split"] == split])


def scores_in(card: Card, table: pd.DataFrame) -> Scores:
    """The scores in rows that `Scores.table` made."""
    if len(card.classes) == 2:
        score = table["score"].to_numpy(object).astype(float)
        probabilities = np.column_stack([1 - score, score])
    else:
        probabilities = table[[f"p_{name}" for name in card.classes]].to_numpy(object).astype(float)
    return Scores(card, table, pd.Index(card.classes).get_indexer(table["label"]), probabilities)
