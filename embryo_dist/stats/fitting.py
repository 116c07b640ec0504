"""Linear fits to a loss that torch can differentiate."""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from embryo_dist.stats.bootstrap import Floats

Loss = Callable[[Tensor], Tensor]
BIAS_VARIANCE = 100
SCALES = (0.001, 100.0)
"""Bounds, which keep the order of the scores even if validation ranks them backwards."""


@torch.enable_grad()
def minimize(loss: Loss, start: Floats, bounds: list[tuple[float, float]] | None = None) -> Floats:
    def with_gradient(values: Floats) -> tuple[float, Floats]:
        found = loss(point := torch.tensor(values, requires_grad=True))
        return found.item(), torch.autograd.grad(found, point)[0].numpy()

    best: Floats = scipy.optimize.minimize(
        with_gradient, start, method="L-BFGS-B", jac=True, bounds=bounds, tol=1e-10
    ).x
    return best


def fit_linear(
    inputs: Floats, loss: Callable[[Tensor, Tensor], Tensor], *, biases: int, variance: float
) -> tuple[Floats, Floats]:
    """The weight [inputs] and bias that minimise `loss(inputs @ weight, bias)`, a sum over the samples.

    Both have Gaussian priors: of this `variance` for the weight, and a wide one for the bias.
    """
    given = torch.from_numpy(inputs * np.sqrt(variance)).double()

    def posterior(point: Tensor) -> Tensor:
        weight, bias = point[biases:], point[:biases]
        prior = (weight.square().sum() + bias.square().sum() / BIAS_VARIANCE) / 2
        return (loss(given @ weight, bias) + prior) / len(inputs)

    best = minimize(posterior, np.zeros(biases + inputs.shape[1]))
    return best[biases:] * np.sqrt(variance), best[:biases]


def fit_scales(
    logits: Floats, loss: Loss, unit: float = 1, prior: tuple[Floats, float] | None = None
) -> tuple[Floats, Floats]:
    """For `logits` [parts, samples, width], the scales and shift whose sum has the least mean `loss`.

    `unit` is a usual difference between two logits. A `prior` has the scales' means and their deviation.
    """
    parts, count, width = logits.shape
    centres, unit = logits.mean(1), max(logits.std(1).max(), unit)
    given, start = torch.from_numpy(logits - centres[:, None]), torch.from_numpy(centres[0])
    means, deviation = prior or (np.ones(parts), np.inf)

    def posterior(point: Tensor) -> Tensor:
        scales, shift = point[:parts], start + unit * point[parts:]
        penalty = ((scales - torch.from_numpy(means)) / deviation).square().sum() / 2
        return loss(torch.tensordot(scales, given, 1) + shift) + penalty / count

    best = minimize(posterior, np.r_[means, np.zeros(width)], [SCALES] * parts + [(-np.inf, np.inf)] * width)
    return best[:parts], centres[0] + unit * best[parts:] - best[:parts] @ centres
