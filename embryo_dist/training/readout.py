"""The second stage: a linear readout on frozen features and covariates. Validation fits the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from embryo_dist.data.folds import INNER_FOLDS, deal
from embryo_dist.errors import UserError
from embryo_dist.shards.splitting import link_patients
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.fitting import fit_scales
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Target

SCALE_DEVIATION = 0.3
"""Of the prior on each part's scale in a sum of readouts. It matters while held-out samples are few."""


@dataclass(frozen=True, eq=False)
class Examples:
    parts: dict[str, Floats]
    """[samples, width] each: the features of the `images`, and the encoded `covariates`."""
    samples: pd.DataFrame

    def take(self, chosen: NDArray[np.bool_]) -> Self:
        return type(self)({name: part[chosen] for name, part in self.parts.items()}, self.samples[chosen])

    def of(self, target: Target) -> Self:
        return self.take((self.samples[target.name] != "").to_numpy())


@dataclass(frozen=True, eq=False)
class Readout:
    target: Target
    weights: dict[str, Floats]
    """For each of the parts that it uses."""
    bias: Floats

    def logits(self, examples: Examples) -> Floats:
        return sum((examples.parts[name] @ weight.T for name, weight in self.weights.items()), self.bias)

    def weight_over(self, examples: Examples) -> Floats:
        """Its weight on all the parts side by side: zero on those that it does not use."""
        unused = {name: np.zeros((len(self.bias), part.shape[1])) for name, part in examples.parts.items()}
        return np.hstack(list((unused | self.weights).values()))

    def scores(self, examples: Examples) -> Scores:
        return _scores(self.target, self.logits(examples), examples.samples)


def fit_readout(target: Target, part: str, train: Examples) -> Readout:
    """On one part alone: beside features that were trained on these samples, no covariate would count."""
    train = train.of(target)
    inputs = train.parts[part]
    if not np.isfinite(inputs).all():
        raise UserError(
            "The encoder's features are not finite: start again in a new --out, with a lower --lr."
        )
    centre, spread = inputs.mean(0), inputs.std(0)
    spread = spread.clip(min=0.1 * spread.mean() + 1e-12)  # Nearly dead features would be blown up.
    with threadpool_limits(1):  # Its products are small: more threads only wait for one another.
        weight, bias = target.fit((inputs - centre) / spread, train.samples)
    weight = weight.astype(float) / spread
    return Readout(target.with_training_rule(train.samples), {part: weight}, bias - weight @ centre)


def cross_fit(target: Target, train: Examples) -> Examples:
    """Each part's logits for the training samples, from readouts that were fitted without their patients."""
    train = train.of(target)
    folds = deal(train.samples, link_patients(train.samples), [target.name], INNER_FOLDS).to_numpy()
    logits = {part: np.zeros((len(folds), target.width)) for part in train.parts}
    levels, scored = target.levels(train.samples).indices, np.zeros(len(folds), bool)
    for held in (folds == fold for fold in np.unique(folds)):
        if set(levels[held]) <= set(levels[~held]):  # Or else one patient has all of a class.
            scored |= held
            for part in logits:
                logits[part][held] = fit_readout(target, part, train.take(~held)).logits(train.take(held))
    return Examples(logits, train.samples).take(scored)


def calibrate(
    readouts: Sequence[Readout], held_out: Examples, sensitivity: float | None = None
) -> tuple[Readout, dict[str, Any]]:
    """Add up `readouts`, each at the scale that suits its `held_out` logits best, and fit the target's rule.

    Also returns a record of that. Too few samples only weigh the images against the covariates.
    """
    target, samples = readouts[0].target, held_out.samples
    weights = {part: weight for readout in readouts for part, weight in readout.weights.items()}
    reason, added = target.too_few(samples), len(readouts) > 1
    unfitted = {"fitted": False, "temperature": None, "reason": f"validation has {reason}"}
    if reason and not added:
        return readouts[0], unfitted

    logits = np.stack([held_out.parts[part] for part in weights])
    scales = np.array([target.usual_scale if part == "images" else 1.0 for part in weights])
    if not reason or samples[target.name].nunique() > 1:
        prior = (scales, SCALE_DEVIATION) if added else None
        scales, shift = fit_scales(logits, target.calibration_loss(samples), target.unit(samples), prior)
    weights = {part: scale * weights[part] for part, scale in zip(weights, scales, strict=True)}
    bias = scales @ np.stack([readout.bias for readout in readouts])
    if reason:
        # Each readout holds the labels' base rate, which must count once. Covariates are centred, so their
        # readout's bias is that alone.
        return Readout(target, weights, bias + (1 - scales.sum()) * readouts[-1].bias), unfitted

    scores = _scores(target, np.tensordot(scales, logits, 1) + shift, samples)
    target = replace(target.with_rule(scores, sensitivity), calibrated=True)
    fitted = {"fitted": True, "temperature": float(1 / scales[0]), "reason": None}
    return Readout(target, weights, bias + shift), fitted


def _scores(target: Target, logits: Floats, samples: pd.DataFrame) -> Scores:
    return Scores.of(target, samples, target.activate(torch.from_numpy(logits)).numpy())
