"""The projection heads of Payá et al., from features to the space where the loss is taken."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

WIDTH = 128


def mlp(features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, WIDTH), nn.LeakyReLU(), nn.Linear(WIDTH, WIDTH))


class Clustering(nn.Module):
    """Soft assignment to trainable centres, by a Student's t kernel."""

    def __init__(self, centres: Tensor) -> None:
        super().__init__()
        self.centres = nn.Parameter(centres)

    def forward(self, features: Tensor) -> Tensor:
        origin = self.centres.detach().mean(0)  # Expanding the square about zero would lose digits.
        points, centres = features - origin, self.centres - origin
        squared = points.square().sum(1, keepdim=True) - 2 * points @ centres.T + centres.square().sum(1)
        closeness = 1 / (1 + squared.clamp_min(0))
        return closeness / closeness.sum(1, keepdim=True)


def k_means(features: Tensor, seed: int) -> Tensor:
    """Centres for `Clustering`. From random ones, every embryo would get the same assignment."""
    from sklearn.cluster import KMeans

    distinct = features.unique(dim=0)
    found = KMeans(min(WIDTH, len(distinct)), n_init=1, random_state=seed).fit(distinct.numpy())
    return torch.from_numpy(found.cluster_centers_)[torch.arange(WIDTH) % found.n_clusters]


class RandomFourier(nn.Module):
    """Fixed random features whose inner product approximates a Gaussian kernel (Rahimi and Recht)."""

    directions: Tensor
    phases: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("directions", torch.randn(features, WIDTH) / math.sqrt(features / 2))
        self.register_buffer("phases", torch.rand(WIDTH) * math.tau)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cos(features @ self.directions + self.phases)


HEADS: dict[str, Callable[[int, Callable[[], Tensor], int], nn.Module]] = {
    "mlp": lambda width, features, seed: mlp(width),
    "kmeans": lambda width, features, seed: Clustering(k_means(features(), seed)),
    "rff": lambda width, features, seed: RandomFourier(width),
}
"""Each is made from the encoder's width, a function that gives some samples' features, and the seed."""
