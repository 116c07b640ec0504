"""Tell an image that is unlike those that a model trained on, by its Mahalanobis distance from them.

An encoder learns to ignore what does not tell the classes apart, so its features miss much. There are three
measures, each with a limit that is set on held-out embryos:

    features    the distance of the encoder's features
    image       the distance of a few statistics of the pixels
    negative    that distance, over the same distance of the image's negative
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embryo_dist.models.encoder import as_images
from embryo_dist.models.features import Reader
from embryo_dist.models.saved import Model
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Indices

Summary = dict[str, Tensor]
"""Means, spreads, principal axes and limits. It is empty for a model that had too few embryos."""

FEWEST, FEWEST_PATIENTS, FEWEST_VALIDATED, MOST = 50, 10, 20, 1024
MOST_AXES, SAMPLES_AN_AXIS = 32, 8
"""With as many axes as samples, the axes would give the samples away."""
FOLDS, QUANTILE = 5, 0.98
MARGINS = {"features": 1.5, "image": 1.4, "negative": 1.4}
"""A limit is this many times the `QUANTILE` of held-out embryos."""

SIDE, RINGS, BLURS, AT_ONCE = 64, 6, (1, 3, 12, 48), 64
FLAT = 1 / 255


@dataclass(frozen=True)
class Gaussian:
    """Standardised features: their first principal axes, and one variance for all other directions."""

    mean: Tensor
    std: Tensor
    axes: Tensor
    variances: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> "Gaussian":
        count, width = features.shape
        mean, std = features.mean(0), features.std(0)
        std = std.clamp_min(0.1 * std.mean() + 1e-6)  # Nearly dead features would be blown up.
        _, singular, axes = torch.linalg.svd((features - mean) / std, full_matrices=False)
        variances, kept = singular.square() / count, min(MOST_AXES, count // SAMPLES_AN_AXIS, width - 1)
        rest = variances[kept:].sum(0, keepdim=True) / (width - kept)
        return cls(mean, std, axes[:kept], torch.cat([variances[:kept], rest]) + 0.01)

    def distance(self, features: Tensor) -> Tensor:
        standard = (features - self.mean) / self.std
        along = standard @ self.axes.T
        across = (standard - along @ self.axes).norm(dim=1, keepdim=True)
        return (torch.cat([along, across], 1).square() / self.variances).sum(1).sqrt()


def summarise(shards: Shards, rows: dict[str, Indices], features: dict[str, Tensor]) -> Summary:
    """The summary of a model's `train` samples, with limits that `val` helps to set."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows["train"]))[:MOST])
    train = rows["train"][chosen]
    patients = shards.samples["patient"].iloc[train].factorize()[0]
    if len(train) < FEWEST or len(set(patients)) < FEWEST_PATIENTS:
        return {}
    statistics, folds = _read_statistics(shards.read, train), torch.from_numpy(patients % FOLDS)
    by_fold = [
        _of_images(Gaussian.fit(statistics[folds != fold, 0]), statistics[folds == fold])
        for fold in range(FOLDS)
    ]
    held_out = {name: torch.cat([each[name] for each in by_fold]) for name in by_fold[0]}
    fitted = {"image": Gaussian.fit(statistics[:, 0])}
    if len(rows["val"]) >= FEWEST_VALIDATED:  # The encoder has drawn its training samples together.
        fitted["features"] = Gaussian.fit(features["train"][chosen])
        held_out["features"] = fitted["features"].distance(features["val"])
    # Under 1, an image is nearer than its negative is, or nearer than one standard deviation.
    summary = {
        f"{name}.limit": (MARGINS[name] * each.quantile(QUANTILE)).clamp_min(1)
        for name, each in held_out.items()
    }
    for name, gaussian in fitted.items():
        summary |= {f"{name}.{part}": tensor for part, tensor in vars(gaussian).items()}
    return summary


def excess(summary: Summary, read: Reader, rows: Indices, features: Tensor) -> Tensor:
    """For each of `rows`, its largest measure as a multiple of the limit: above 1, it is an outlier."""

    def gaussian(name: str) -> Gaussian:
        return Gaussian(*(summary[f"{name}.{part}"] for part in Gaussian.__annotations__))

    if not summary or not len(rows):
        return torch.zeros(len(rows))
    measures = _of_images(gaussian("image"), _read_statistics(read, rows))
    if "features.limit" in summary:
        measures["features"] = gaussian("features").distance(features.cpu())
    return torch.stack([each / summary[f"{name}.limit"] for name, each in measures.items()]).amax(0)


def no_limits(model: Model) -> str:
    """Why a model with no summary withholds nothing."""
    cause = "is of format 1" if model.format == 1 else "had too few training images to set a limit"
    return f"The model {cause}, so it withholds no score, however odd the image."


def image_statistics(images: Tensor) -> Tensor:
    """[n, statistics] of images [n, channels, size, size]. A flip or a quarter turn changes none of them."""
    images = _shrunk(images)
    grey = images.mean(1, keepdim=True)
    sharp = (grey - grey.mean((2, 3), keepdim=True)) / (grey.std((2, 3), keepdim=True) + FLAT)
    found = [(each + FLAT).log() for each in torch.std_mean(images, (2, 3))] + [sharp.flatten(1) @ _rings()]
    for blur in map(
        _blur, BLURS
    ):  # Each band of detail: its strength, its skew, and whether it lies in the light.
        blurred = blur @ sharp @ blur.T
        strength = (sharp - blurred).square().mean((2, 3), keepdim=True).sqrt() + 1e-3
        band = (sharp - blurred) / strength
        found += [each.mean((2, 3)) for each in (strength.log(), band.abs() * band, band.abs() * blurred)]
        sharp = blurred
    return torch.cat(found, 1)


def _shrunk(images: Tensor) -> Tensor:
    return F.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)


def _read_statistics(read: Reader, rows: Indices) -> Tensor:
    """[rows, 2, statistics]: those of each image, then of its negative."""
    found = []
    for start in range(0, len(rows), AT_ONCE):
        images = _shrunk(as_images(torch.as_tensor(read(rows[start : start + AT_ONCE]))))
        found.append(torch.stack(image_statistics(torch.cat([images, 1 - images])).chunk(2), 1))
    return torch.cat(found)


def _of_images(gaussian: Gaussian, statistics: Tensor) -> dict[str, Tensor]:
    image, negative = map(gaussian.distance, statistics.unbind(1))
    return {"image": image, "negative": image / negative.clamp_min(1)}


def _rings() -> Tensor:
    """[pixels, rings]: the mean of each ring round the centre. The last ring is the corners."""
    offset = (torch.arange(SIDE) + 0.5) / SIDE * 2 - 1
    ring = (torch.hypot(offset[:, None], offset) * (RINGS - 1)).long().clamp_max(RINGS - 1)
    return F.normalize(F.one_hot(ring.flatten()).to(offset.dtype), p=1, dim=0)


def _blur(passes: int) -> Tensor:
    """[side, side]: so many passes of the filter (1, 2, 1) along one axis, with the edge repeated."""
    padded = F.pad(torch.eye(SIDE)[None], (1, 1), mode="replicate")[0]
    return torch.linalg.matrix_power((padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]) / 4, passes)
