"""What a model made of some samples, and predictions.csv, which keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.targets.target import Target

IDENTIFIERS = ("embryo", "patient", "cycle", "slide")


@dataclass(frozen=True, eq=False)
class Scores:
    """Of one target."""

    target: Target
    samples: pd.DataFrame
    """A row for each: `embryo`, `patient`, the target's column, and whatever else is known."""
    labels: Floats
    outputs: Floats
    predictions: Floats

    @classmethod
    def of(cls, target: Target, samples: pd.DataFrame, outputs: Floats) -> Self:
        return cls(target, samples, target.labels(samples), outputs, target.predict(outputs))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def score(self) -> Floats:
        return self.target.score(self.outputs)

    @property
    def observed(self) -> Floats:
        return self.target.observed(self.labels)

    @property
    def patients(self) -> NDArray[Any]:
        return np.asarray(self.samples["patient"])

    @property
    def noun(self) -> str:
        return noun_of(self.samples)

    def count_patients(self, among: NDArray[np.bool_] | slice = slice(None)) -> int:
        return len(set(self.patients[among]))

    def take(self, chosen: NDArray[Any]) -> Self:
        """Some of the samples, by position or by mask."""
        arrays = {name: getattr(self, name)[chosen] for name in ("labels", "outputs", "predictions")}
        return replace(self, samples=self.samples.iloc[chosen], **arrays)

    def labelled(self) -> Self:
        return self.take(~np.isnan(self.labels))

    def metrics(self) -> dict[str, float | None]:
        """Without intervals."""
        with np.errstate(invalid="ignore", divide="ignore"):
            found = self.target.metrics(self, np.ones((1, len(self))))
        return {name: None if np.isnan(value) else float(value) for name, (value,) in found.items()}


def noun_of(samples: pd.DataFrame) -> str:
    return "tile" if "slide" in samples else "embryo"


def cycles(samples: pd.DataFrame) -> Indices:
    """A number for each sample's cycle, or for its patient where no cycle is given."""
    # Clinics number each patient's cycles from 1.
    keys = [name for name in ("patient", "cycle") if name in samples]
    return np.asarray(samples.groupby(keys).ngroup())


def prefixes(targets: Sequence[Target]) -> list[str]:
    """What goes before the names of each target's columns and metrics: nothing, if there is only one."""
    return [f"{target.name}_" if len(targets) > 1 else "" for target in targets]


def to_table(each: Sequence[Scores], split: str) -> pd.DataFrame:
    """The rows of predictions.csv, from each target's scores of the same samples."""
    samples = each[0].samples
    table = samples[[name for name in IDENTIFIERS if name in samples]].assign(split=split)
    for scores, prefix in zip(each, prefixes([scores.target for scores in each]), strict=True):
        columns = scores.target.columns(scores.outputs, scores.predictions)
        for name, values in {"label": scores.samples[scores.target.name], **columns}.items():
            table[prefix + name] = values
    return table.assign(digest=samples["digest"])


def from_table(targets: Sequence[Target], table: pd.DataFrame) -> list[Scores]:
    each = []
    for target, prefix in zip(targets, prefixes(targets), strict=True):
        own = {name.removeprefix(prefix): table[name] for name in table if name.startswith(prefix)}
        samples = table.assign(**{target.name: own["label"]})
        each.append(Scores(target, samples, target.labels(samples), *target.read_columns(pd.DataFrame(own))))
    return each
