"""The linear classifier on frozen features: the paper's second stage, and the validation probe."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from embryo_dist.errors import UserError

FREEDOM = 20.0
"""scikit-learn's C times the number of features, so that wide and narrow encoders are held alike."""


def fit_classifier(features: Tensor, labels: NDArray[np.int64]) -> dict[str, Tensor]:
    """The state dict of a linear layer: a class-balanced, regularised logistic regression."""
    if not features.isfinite().all():
        raise UserError(
            "The encoder's features are not finite: start again in a new --out, with a lower --lr."
        )
    centre, spread = features.mean(0), features.std(0, correction=0)
    spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)  # Nearly dead features would be blown up.
    regression = LogisticRegression(C=FREEDOM / features.shape[1], class_weight="balanced", max_iter=1000)
    # Its products are small: more threads only wait for one another.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression.fit(((features - centre) / spread).numpy(), labels)
    weight = torch.from_numpy(regression.coef_).to(features.dtype) / spread
    bias = torch.from_numpy(regression.intercept_).to(features.dtype) - weight @ centre
    if len(weight) == 1:  # Two classes are fitted as one difference of logits.
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return {"weight": weight, "bias": bias}
