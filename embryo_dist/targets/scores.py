"""What a model made of some samples, and predictions.csv, which keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.targets.columns import IDENTIFIERS
from embryo_dist.targets.grades import GARDNER_PARTS
from embryo_dist.targets.target import Target

ABLATIONS = ("images", "covariates")


@dataclass(frozen=True, eq=False)
class Scores:
    """Of one target."""

    target: Target
    samples: pd.DataFrame
    """A row for each: `embryo`, `patient`, the target's column, and whatever else is known."""
    labels: Floats
    outputs: Floats
    predictions: Floats
    ablations: dict[str, Floats] = field(default_factory=dict)
    """With covariates, the score from each of ABLATIONS alone."""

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

    def count_rarer(self) -> int:
        """The patients on the smaller side of the most even cut between better and worse labels."""
        by_patient, cuts = pd.Series(self.observed).groupby(self.patients), np.unique(self.observed)
        worst, best = np.sort(by_patient.min()), np.sort(by_patient.max())
        below, above = worst.searchsorted(cuts, "right"), len(best) - best.searchsorted(cuts, "right")
        return int(np.minimum(below, above).max(initial=0))

    def take(self, chosen: NDArray[Any]) -> Self:
        """Some of the samples, by position or by mask."""
        arrays = {name: getattr(self, name)[chosen] for name in ("labels", "outputs", "predictions")}
        ablations = {name: score[chosen] for name, score in self.ablations.items()}
        return replace(self, samples=self.samples.iloc[chosen], ablations=ablations, **arrays)

    def labelled(self) -> Self:
        return self.take(~np.isnan(self.labels))

    def metrics(self) -> dict[str, float | None]:
        """Without intervals."""
        with np.errstate(invalid="ignore", divide="ignore"):
            found = self.target.metrics(self, np.ones((1, len(self))))
        return {name: None if np.isnan(value) else float(value) for name, (value,) in found.items()}


def mean_scores(members: Sequence[Scores]) -> Scores:
    """An ensemble's: the mean of its members' outputs for the same samples, under the mean of their rules."""
    target = members[0].target.with_mean_rule([member.target for member in members])
    mean = Scores.of(target, members[0].samples, np.mean([member.outputs for member in members], 0))
    shared = [name for name in ABLATIONS if all(name in member.ablations for member in members)]
    return replace(
        mean, ablations={name: np.mean([each.ablations[name] for each in members], 0) for name in shared}
    )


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
        columns |= {f"score_{name}": score for name, score in scores.ablations.items()}
        for name, values in {"label": scores.samples[scores.target.name], **columns}.items():
            table[prefix + name] = values
    table = with_gardner(table, [scores.target for scores in each])
    return table.join(
        samples[[name for name in ("digest", "fold_") if name in samples]].rename(columns={"fold_": "fold"})
    )


def gardner_name(targets: Sequence[Target]) -> str | None:
    """What the three parts of a Gardner grade are called together, if they are among `targets`."""
    parts = [target for target in targets if target.name in GARDNER_PARTS and target.kind == "ordinal"]
    return (parts[0].gardner or "gardner") if len(parts) == len(GARDNER_PARTS) else None


def with_gardner(table: pd.DataFrame, targets: Sequence[Target]) -> pd.DataFrame:
    """`table` with the predicted parts of a Gardner grade put together, as `4AB`."""
    if not (name := gardner_name(targets)):
        return table
    parts = table[[f"{part}_prediction" for part in GARDNER_PARTS]]
    return table.assign(**{f"{name}_prediction": ["".join(grade).upper() for grade in parts.to_numpy()]})


def from_table(targets: Sequence[Target], table: pd.DataFrame) -> list[Scores]:
    each = []
    for target, prefix in zip(targets, prefixes(targets), strict=True):
        own = {name.removeprefix(prefix): table[name] for name in table if name.startswith(prefix)}
        samples = table.assign(**{target.name: own["label"]})
        outputs, predictions = target.read_columns(pd.DataFrame(own))
        ablations = {
            name: own[f"score_{name}"].to_numpy(object).astype(float)
            for name in ABLATIONS
            if f"score_{name}" in own
        }
        each.append(Scores(target, samples, target.labels(samples), outputs, predictions, ablations))
    return each
