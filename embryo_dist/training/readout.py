"""The second stage: a linear readout on frozen features. Validation fits the same after each epoch."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from embryo_dist.errors import UserError
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.stats.fitting import fit_temperature
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Target


@dataclass(frozen=True, eq=False)
class Readout:
    target: Target
    weight: Floats
    bias: Floats

    def logits(self, features: Tensor) -> Floats:
        return features.double().numpy() @ self.weight.T + self.bias

    def scores(self, features: Tensor, samples: pd.DataFrame) -> Scores:
        return Scores.of(
            self.target, samples, self.target.activate(torch.from_numpy(self.logits(features))).numpy()
        )


def fit_readout(target: Target, features: Tensor, samples: pd.DataFrame) -> Readout:
    if not features.isfinite().all():
        raise UserError(
            "The encoder's features are not finite: start again in a new --out, with a lower --lr."
        )
    centre, spread = features.mean(0), features.std(0, correction=0)
    spread = spread.clamp_min(0.1 * spread.mean() + 1e-12)  # Nearly dead features would be blown up.
    with threadpool_limits(1):  # Its products are small: more threads only wait for one another.
        weight, bias = target.fit(((features - centre) / spread).numpy(), samples)
    weight = weight.astype(float) / spread.numpy()
    return Readout(target, weight, bias - weight @ centre.numpy())


def calibrate(readout: Readout, features: Tensor, samples: pd.DataFrame) -> tuple[Readout, dict[str, Any]]:
    """The readout with its scale and its target's rule fitted to validation, and a record of that."""
    if reason := readout.target.too_few(samples):
        return readout, {"fitted": False, "temperature": None, "reason": f"validation has {reason}"}
    temperature, shift = fit_temperature(readout.logits(features), readout.target.calibration_loss(samples))
    scaled = replace(readout, weight=readout.weight / temperature, bias=readout.bias / temperature + shift)
    target = replace(readout.target.with_rule(scaled.scores(features, samples)), calibrated=True)
    return replace(scaled, target=target), {"fitted": True, "temperature": temperature, "reason": None}
