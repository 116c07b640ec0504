"""Linear fits to a loss that torch can differentiate."""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from embryo_dist.stats.bootstrap import Floats

Loss = Callable[[Tensor], Tensor]
TEMPERATURES = (0.01, 1000.0)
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


def fit_temperature(logits: Floats, loss: Loss) -> tuple[float, Floats]:
    """The temperature and shift that minimise `loss(logits / temperature + shift)`."""
    given, width = torch.from_numpy(logits), logits.shape[1]
    bounds = [(1 / TEMPERATURES[1], 1 / TEMPERATURES[0]), *[(-np.inf, np.inf)] * width]
    best = minimize(lambda point: loss(given * point[0] + point[1:]), np.r_[1.0, np.zeros(width)], bounds)
    return float(1 / best[0]), best[1:]
