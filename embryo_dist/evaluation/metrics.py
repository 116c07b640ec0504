"""A target's metrics with their intervals, as results.json holds them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from embryo_dist.stats.bootstrap import (
    Estimate,
    Floats,
    Statistic,
    estimate,
    estimate_share,
    resample,
    tabulate,
)
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis


def draws_of(scores: Scores, statistic: Statistic, everyone: ArrayLike | None = None) -> dict[str, Floats]:
    """Over several folds, each patient both is tested and trains the models that test the others.

    That up to doubles the variance, which a plain bootstrap does not see.
    """
    return resample(scores.patients, statistic, everyone, halved=spans_folds(scores))


def spans_folds(scores: Scores) -> bool:
    return "fold_" in scores.samples and scores.samples["fold_"].nunique() > 1


def metric_draws(scores: Scores, everyone: ArrayLike | None = None) -> dict[str, Floats]:
    return draws_of(scores, lambda weights: scores.target.metrics(scores, weights), everyone)


def estimates(draws: Mapping[str, Floats], bases: Mapping[str, Basis]) -> dict[str, Estimate]:
    return {name: _estimate(draws[name], basis) for name, basis in bases.items()}


def _estimate(draws: Floats, basis: Basis) -> Estimate:
    plain = estimate(draws, basis.patients, basis.undefined)
    if basis.trials is None or plain.interval is None:
        return plain
    least, span = basis.bounds[0], basis.bounds[1] - basis.bounds[0]
    share = estimate_share((draws - least) / span, basis.patients, basis.undefined, basis.trials)
    low, high = share.interval or (0, 1)
    return replace(plain, interval=(least + span * low, least + span * high))


def differences(
    first: Mapping[str, Floats], second: Mapping[str, Floats], bases: Mapping[str, Basis]
) -> dict[str, Any]:
    """Paired, if the draws are of the same patients."""
    draws = {name: first[name] - second[name] for name in bases}
    return tabulate(estimates(draws, {name: replace(basis, trials=None) for name, basis in bases.items()}))


def measure(scores: Scores, **more: Estimate) -> dict[str, Any]:
    """The metrics, and any `more`, with their intervals and counts."""
    target = scores.target
    confusion = np.zeros((len(target.classes),) * 2, int)
    if target.classes:
        np.add.at(confusion, (scores.labels.astype(int), scores.predictions.astype(int)), 1)
    return {
        **tabulate(estimates(metric_draws(scores), _bases(scores)) | more),
        "embryos": len(scores),
        "patients": scores.count_patients(),
        "counts": dict(zip(target.classes, confusion.sum(1).tolist(), strict=True)),
        "small": bool(target.too_few(scores.samples)),
        "confusion": confusion.tolist(),
    }


def difference(first: Scores, second: Scores) -> dict[str, Any]:
    """`first`'s metrics minus `second`'s, with paired intervals. Both hold the same samples in one order."""
    return differences(metric_draws(first), metric_draws(second), _bases(first))


def baseline(scores: Scores) -> dict[str, Any]:
    """The metrics of a model that knows only how common each label is among these samples."""
    output, prediction = scores.target.baseline(scores.labels)
    outputs, predictions = np.tile(output, (len(scores), 1)), np.full(len(scores), prediction)
    found, bases = replace(scores, outputs=outputs, predictions=predictions).metrics(), _bases(scores)
    named = pd.DataFrame(scores.target.columns(outputs[:1], predictions[:1]))["prediction"].tolist()
    return {
        **tabulate({
            name: Estimate(value, reason=bases[name].undefined if value is None else None)
            for name, value in found.items()
        }),
        "class": next(iter(named), None),
    }  # fmt: skip


def _bases(scores: Scores) -> dict[str, Basis]:
    if not len(scores):
        return dict.fromkeys(
            scores.target.titles | scores.target.headline, Basis(0, f"there are no labelled {scores.noun}s")
        )
    return scores.target.bases(scores)
