"""A new scale and shift of a model's logits, and a new rule for its predictions, from a site's own labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.fitting import fit_scales
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Target


@dataclass(frozen=True, eq=False)
class Recalibration:
    """Of one target. The models of an ensemble share it, as it is their mean that must be calibrated."""

    target: Target
    scale: float
    shift: Floats

    @classmethod
    def fit(cls, target: Target, logits: Floats, samples: pd.DataFrame, sensitivity: float | None) -> Self:
        """`logits` are [models, samples, width]."""
        known = (samples[target.name] != "").to_numpy()
        logits, samples = logits[:, known], samples[known]
        loss = target.calibration_loss(samples)

        def of_the_mean(flat: Tensor) -> Tensor:
            each = flat.view(logits.shape)
            return loss(each.log_softmax(2).logsumexp(0) if target.classes else each.mean(0))

        (scale,), shift = fit_scales(logits.reshape(1, -1, target.width), of_the_mean, target.unit(samples))
        fitted = cls(target, float(scale), shift)
        ruled = target.with_rule(fitted.scores(logits, samples), sensitivity)
        return replace(fitted, target=replace(ruled, calibrated=True))

    def scores(self, logits: Floats, samples: pd.DataFrame) -> Scores:
        each = [self.target.activate(torch.from_numpy(self.scale * one + self.shift)) for one in logits]
        return Scores.of(self.target, samples, torch.stack(each).mean(0).numpy())


def too_few(target: Target, samples: pd.DataFrame, folds: np.ndarray) -> str | None:
    """Why what is left without one of the folds cannot calibrate, if so."""
    known = (samples[target.name] != "").to_numpy()
    reasons = (target.too_few(samples[known & (folds != fold)]) for fold in np.unique(folds))
    return next(filter(None, reasons), None)


def cross_fitted(
    target: Target, logits: Floats, samples: pd.DataFrame, folds: np.ndarray, sensitivity: float | None
) -> Scores:
    """Each fold's scores and predictions, under a recalibration that was fitted on the other folds."""
    outputs, predictions = np.empty(logits.shape[1:]), np.empty(len(samples))
    for held in (folds == fold for fold in np.unique(folds)):
        fitted = Recalibration.fit(target, logits[:, ~held], samples[~held], sensitivity)
        scores = fitted.scores(logits[:, held], samples[held])
        outputs[held], predictions[held] = scores.outputs, scores.predictions
    return Scores(target, samples, target.labels(samples), outputs, predictions)
