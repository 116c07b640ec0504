"""The paper's six metrics and the Brier score, computed for many bootstrap resamples at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embryo_dist.evaluation.bootstrap import Estimate, estimate, estimate_share, resample, tabulate
from embryo_dist.evaluation.calibration import FEWEST_OF_A_CLASS
from embryo_dist.evaluation.scores import Floats, Indices, Scores
from embryo_dist.formatting import sample_noun

TITLES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "precision": "Precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f1": "F1",
    "brier": "Brier score",
}


def auc(labels: Indices, probabilities: Floats) -> float | None:
    """The mean one-against-rest AUC of the classes present; None unless there are two."""
    labels, probabilities = np.asarray(labels), np.asarray(probabilities)
    if len(np.unique(labels)) < 2 or not np.isfinite(probabilities).all():
        return None
    with np.errstate(invalid="ignore"):
        return float(_macro_auc(labels, probabilities, np.ones((1, len(labels))))[0])


def weighted_auc(positive: NDArray[np.bool_], score: Floats, weights: Floats) -> Floats:
    """The chance that a positive outscores a negative, a tie counting half, for each row of `weights`."""
    negatives = np.flatnonzero(~positive)[np.argsort(score[~positive])]
    below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    beaten, matched = (np.searchsorted(score[negatives], score[positive], side) for side in ("left", "right"))
    positives = weights[:, positive]
    wins: Floats = (positives * (below[:, beaten] + below[:, matched])).sum(1) / 2
    return np.divide(wins, positives.sum(1) * below[:, -1])


def weighted_metrics(
    labels: Indices, probabilities: Floats, calls: Indices, weights: Floats
) -> dict[str, Floats]:
    """With two classes, the positive one's figures; with more, the mean over the classes present."""
    classes = probabilities.shape[1]
    truth, called = np.eye(classes)[labels], np.eye(classes)[calls]  # [samples, classes]
    total = weights.sum(1, keepdims=True)
    real, claimed, hits = weights @ truth, weights @ called, weights @ (truth * called)  # [draws, classes]
    by_class = {
        "precision": hits / claimed if classes == 2 else hits / claimed.clip(min=1),
        "sensitivity": hits / real,
        "specificity": (total - real - claimed + hits) / (total - real),
        "f1": 2 * hits / (real + claimed),
    }
    errors = (probabilities - truth) ** 2
    return {
        "auc": _macro_auc(labels, probabilities, weights),
        "accuracy": hits.sum(1) / total[:, 0],
        **{name: each[:, 1] if classes == 2 else _mean(each, real > 0) for name, each in by_class.items()},
        "brier": weights @ (errors[:, 1] if classes == 2 else errors.sum(1)) / total[:, 0],
    }


def metric_draws(scores: Scores) -> dict[str, Floats]:
    calls = scores.calls
    return resample(
        scores.patients, lambda weights: weighted_metrics(scores.labels, scores.probabilities, calls, weights)
    )


def measure(scores: Scores, **more: Estimate) -> dict[str, Any]:
    """The metrics, and any `more`, with their intervals and counts, as results.json holds them."""
    classes = scores.card.classes
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (scores.labels, scores.calls), 1)
    draws, grounds = metric_draws(scores), _grounds(scores)
    trials = {"accuracy": len(scores)}
    if len(classes) == 2:
        (negatives, positives), called = confusion.sum(1), confusion[:, 1].sum()
        trials |= {"precision": called, "sensitivity": positives, "specificity": negatives}
    estimates = {
        name: estimate(draws[name], *grounds[name])
        if name == "brier"
        else estimate_share(draws[name], *grounds[name], trials.get(name, np.inf))
        for name in TITLES
    }
    return {
        **tabulate(estimates | more),
        "embryos": len(scores),
        "patients": len(set(scores.patients)),
        "counts": dict(zip(classes, confusion.sum(1).tolist(), strict=True)),
        "small": bool(confusion.sum(1).min() < FEWEST_OF_A_CLASS),
        "confusion": confusion.tolist(),
    }


def difference(first: Scores, second: Scores) -> dict[str, Any]:
    """`first`'s metrics minus `second`'s, with paired intervals. Both hold the same samples in one order."""
    ours, theirs, grounds = metric_draws(first), metric_draws(second), _grounds(first)
    return tabulate({
        name: estimate(ours[name] - theirs[name], *grounds[name]) for name in TITLES
    })  # fmt: skip


def baseline(scores: Scores) -> dict[str, Any]:
    """The metrics of always calling these samples' commonest class, with each class's share as its score."""
    counts = np.bincount(scores.labels, minlength=len(scores.card.classes))
    shares = np.tile(counts / max(len(scores), 1), (len(scores), 1))
    calls = np.full(len(scores), counts.argmax())
    with np.errstate(invalid="ignore"):
        found = weighted_metrics(scores.labels, shares, calls, np.ones((1, len(scores))))
    grounds = _grounds(scores)
    estimates = {
        name: Estimate(None, reason=grounds[name][1]) if np.isnan(value) else Estimate(float(value))
        for name, (value,) in found.items()
    }
    return {**tabulate(estimates), "class": scores.card.classes[counts.argmax()] if len(scores) else None}


def _grounds(scores: Scores) -> dict[str, tuple[int, str]]:
    """For each metric, how many patients it rests on, and what it means if it is undefined."""
    noun = sample_noun(scores.card.preprocessing)
    if not len(scores):
        return dict.fromkeys(TITLES, (0, f"there are no labelled {noun}s"))

    def patients(among: NDArray[np.bool_]) -> int:
        return len(set(scores.patients[among]))

    rarest = min(patients(scores.labels == label) for label in np.unique(scores.labels))
    grounds = dict.fromkeys(TITLES, (rarest, f"all {noun}s are of one class"))
    grounds["accuracy"] = grounds["brier"] = len(set(scores.patients)), ""
    if len(scores.card.classes) == 2:
        (no, yes), called = scores.card.classes, scores.calls == 1
        grounds["precision"] = patients(called), f"no {noun} is called {yes}"
        grounds["sensitivity"] = patients(scores.positive), f"no {noun} is labelled {yes}"
        grounds["specificity"] = patients(~scores.positive), f"no {noun} is labelled {no}"
        grounds["f1"] = patients(scores.positive | called), f"no {noun} is labelled or called {yes}"
    return grounds


def _macro_auc(labels: Indices, probabilities: Floats, weights: Floats) -> Floats:
    classes = range(probabilities.shape[1]) if probabilities.shape[1] > 2 else [1]
    each = np.column_stack([weighted_auc(labels == c, probabilities[:, c], weights) for c in classes])
    return _mean(each, ~np.isnan(each))


def _mean(by_class: Floats, counted: NDArray[np.bool_]) -> Floats:
    return np.divide(np.where(counted, by_class, 0).sum(1), counted.sum(1))
