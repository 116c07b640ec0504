"""Turn a class-balanced classifier's output into probabilities, and choose where it calls each class."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

from embryo_dist.evaluation.scores import Floats, Indices, logits
from embryo_dist.formatting import sample_noun
from embryo_dist.models.saved import Model

FEWEST_OF_A_CLASS = 10
TEMPERATURES = (0.01, 1000.0)
"""Bounds, which keep the order of the scores even if validation ranks them backwards."""


def enough_to_fit(labels: Indices, n_classes: int) -> bool:
    """Whether validation is large enough to choose an epoch, a calibration or a threshold."""
    return bool(np.bincount(np.asarray(labels, np.int64), minlength=n_classes).min() >= FEWEST_OF_A_CLASS)


def calibrate(model: Model, features: Tensor, labels: Indices) -> dict[str, Any]:
    """Fit `model`'s classifier and card to these validation samples, in place, and say what was done."""
    classes = len(model.card.classes)
    if not enough_to_fit(labels, classes):
        noun = sample_noun(model.card.preprocessing)
        reason = f"validation has fewer than {FEWEST_OF_A_CLASS} {noun}s of a class"
        return {"fitted": False, "temperature": None, "reason": reason}
    temperature, shift = fit_temperature(logits(model, features).numpy(), labels)
    weight, bias = model.classifier.parameters()
    with torch.no_grad():
        weight.div_(temperature)
        bias.div_(temperature).add_(torch.from_numpy(shift).to(bias))
    # For calibrated scores, the cut that maximises sensitivity plus specificity is the class's share.
    # Searching a small validation split for that cut finds mostly noise.
    shares = (np.bincount(labels) / len(labels)).tolist()
    rule: dict[str, Any] = {"threshold": shares[1]} if classes == 2 else {"prevalence": tuple(shares)}
    model.card = replace(model.card, calibrated=True, **rule)
    return {"fitted": True, "temperature": temperature, "reason": None}


def fit_temperature(logits: Floats, labels: Indices) -> tuple[float, Floats]:
    """The temperature and shift under which softmax(logits / temperature + shift) fits `labels` best."""
    counts = np.bincount(labels)
    # Platt's targets stop short of 0 and 1, so that a separable split does not give certainty.
    doubt = (1 / (counts + 2))[labels, None]
    targets = np.where(np.eye(len(counts), dtype=bool)[labels], 1 - doubt, doubt / (len(counts) - 1))

    def loss(point: Floats) -> tuple[float, Floats]:
        log_probabilities = log_softmax(logits * point[0] + point[1:], axis=1)
        errors = (np.exp(log_probabilities) - targets) / len(labels)
        return -(targets * log_probabilities).sum(1).mean(), np.r_[(errors * logits).sum(), errors.sum(0)]

    bounds = [(1 / TEMPERATURES[1], 1 / TEMPERATURES[0]), *[(None, None)] * len(counts)]
    start = np.r_[1, np.log(counts / counts.mean())]
    best = minimize(loss, start, jac=True, bounds=bounds, tol=1e-12).x
    return float(1 / best[0]), best[1:]
