"""SVCCA (Raghu et al. 2017) from running sums, so that memory does not grow with the number of images."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

KEPT_VARIANCE = 0.99
POINTS_AT_ONCE = 16384  # Bounds the float64 copies.


class LayerPair:
    """Two layers' activations over the same images. Channels are neurons, and positions are data points."""

    def __init__(self) -> None:
        self._points = 0
        self._sums: dict[str, Tensor] = {}

    def add(self, x: Tensor, y: Tensor) -> None:
        """Take in activations [images, channels, height, width]. The finer grid is pooled to the coarser."""
        side = min(x.shape[2], y.shape[2])
        x, y = (_positions(layer, side) for layer in (x, y))  # [images, positions, channels]
        at_once = max(POINTS_AT_ONCE // side**2, 1)
        for some_x, some_y in zip(x.split(at_once), y.split(at_once), strict=True):
            self._add(some_x.double(), some_y.double())

    def _add(self, x: Tensor, y: Tensor) -> None:
        if not self._points:  # The first image meets the last, which only `similarities` knows.
            self._first_x, self._last_y = x[:1].clone(), torch.zeros_like(y[:1])
        terms = {
            "x": x.sum((0, 1)),
            "y": y.sum((0, 1)),
            "xx": _product(x, x),
            "yy": _product(y, y),
            "xy": _product(x, y),
            # Each image meets the one before it.
            "shuffled": _product(x[1:], y[:-1]) + _product(x[:1], self._last_y),
        }
        self._sums = {name: term.add_(self._sums.get(name, 0)) for name, term in terms.items()}
        self._last_y = y[-1:].clone()
        self._points += x.shape[0] * x.shape[1]

    def similarities(self) -> tuple[float, float]:
        """The mean canonical correlation, and the same when the layers never see the same image.

        The second keeps what the layers share by chance, and by position alone (borders, a centred embryo).
        """
        mean = {name: total / self._points for name, total in self._sums.items()}
        shuffled = mean["shuffled"] + _product(self._first_x, self._last_y) / self._points
        white_x, white_y = _whitener(mean["xx"], mean["x"]), _whitener(mean["yy"], mean["y"])

        def mean_correlation(xy: Tensor) -> float:
            covariance = white_x.T @ (xy - mean["x"].outer(mean["y"])) @ white_y
            return torch.linalg.svdvals(covariance).clamp(max=1).mean().item()  # NaN for a constant layer.

        return mean_correlation(mean["xy"]), mean_correlation(shuffled)


def _positions(layer: Tensor, side: int) -> Tensor:
    pooled = layer if layer.shape[2] == side else adaptive_avg_pool2d(layer, side)
    return pooled.flatten(2).mT


def _product(x: Tensor, y: Tensor) -> Tensor:
    return x.flatten(0, 1).T @ y.flatten(0, 1)


def _whitener(squares: Tensor, mean: Tensor) -> Tensor:
    """[channels, kept]: the directions that hold 99% of the variance, each scaled to unit variance."""
    variances, directions = torch.linalg.eigh(squares - mean.outer(mean))  # Rising.
    kept = variances.cumsum(0) > (1 - KEPT_VARIANCE) * variances.sum()
    kept &= variances > 1e-12 * squares.trace()  # Below that is only the rounding of the centring.
    return directions[:, kept] / variances[kept].sqrt()
