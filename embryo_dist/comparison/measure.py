"""One pass over the images that gathers everything: each is read once, and perturbed once for both models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from embryo_dist.comparison.perturbations import Perturbation
from embryo_dist.comparison.sensitivity import change
from embryo_dist.comparison.svcca import LayerPair
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.features import repeatable, samples_at_once
from embryo_dist.models.layers import as_map
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.saved import Model
from embryo_dist.shards.reading import Shards
from embryo_dist.terminal import Progress

RANDOM_SEED = 2**31 - 1  # No run's --seed: the random network must not be the one that a model started from.

Layer = tuple[str, Tensor]
"""A module's name, and its output as [images, channels, side, side]."""


@dataclass(frozen=True)
class Measurements:
    changes: pd.DataFrame
    """A row for each sample and perturbation, with `change_a` and `change_b`."""
    svcca: pd.DataFrame
    spreads: tuple[float, ...]
    """How much each model's predictions vary unperturbed: with two classes, the score's deviation."""


@torch.no_grad()
def measure(
    models: Sequence[Model],
    shards: Shards,
    rows: NDArray[np.int64],
    perturbations: Sequence[Perturbation],
    device: torch.device,
) -> Measurements:
    """Compare two models on `rows`, whose order also pairs the images of the shuffled baseline."""
    kinds = [(model.card.backbone, model.card.architecture) for model in models]
    untrained = {kind: _random_encoder(*kind, shards) for kind in set(kinds)}
    for network in (*models, *untrained.values()):
        network.to(device)
    a, b = (model.encoder for model in models)
    pairs = {
        "A vs B": (a, b),
        "A vs random": (a, untrained[kinds[0]]),
        "B vs random": (b, untrained[kinds[1]]),
    }
    modules: dict[tuple[int, str], str] = {}
    sums: dict[tuple[int, str], LayerPair] = defaultdict(LayerPair)
    changes = torch.empty(len(perturbations), len(rows), 2, dtype=torch.float64)
    probabilities = torch.empty(len(rows), 2, models[0].widths[0])

    at_once = samples_at_once(device, shards.shape[0], views=2)  # Fewer, as their layers are kept.
    with (
        Progress("perturbing images", len(rows) * len(perturbations)) as progress,
        repeatable(),
    ):
        for start in range(0, len(rows), at_once):
            batch = slice(start, start + at_once)
            images = as_images(torch.as_tensor(shards.read(rows[batch]), device=device))
            features, layers = {}, {}
            for encoder in (a, b, *untrained.values()):
                features[encoder], layers[encoder] = activations(encoder, images)
            depth = max(len(layers[a]), len(layers[b]))
            for layer in range(depth):
                for pair, encoders in pairs.items():
                    names, maps = zip(*(_as_deep(layers[one], layer, depth) for one in encoders), strict=True)
                    sums[layer, pair].add(*maps)
                    modules[layer, pair] = " vs ".join(names)

            logits = [model.classifier(features[model.encoder]) for model in models]
            probabilities[batch] = torch.stack(logits, 1).softmax(2)
            for index, perturb in enumerate(perturbations):
                perturbed = perturb(images)
                moved = [
                    change(before, model(perturbed)) for model, before in zip(models, logits, strict=True)
                ]
                changes[index, batch] = torch.stack(moved, 1)
                progress.advance(len(images))

    samples = shards.samples.iloc[rows][["key", "embryo", "patient"]]
    change_table = pd.concat(
        samples.assign(
            perturbation=how.name, strength=how.strength, change_a=moved[:, 0], change_b=moved[:, 1]
        )
        for how, moved in zip(perturbations, changes.numpy(), strict=True)
    )
    svcca_table = pd.DataFrame(
        {
            "layer": layer + 1,
            "pair": name,
            "similarity": similarity,
            "modules": modules[layer, pair],
        }
        for (layer, pair), summed in sums.items()
        for name, similarity in zip((pair, f"{pair}, shuffled"), summed.similarities(), strict=True)
    )
    spreads = (probabilities.var(0).sum(1) / 2).sqrt()
    return Measurements(change_table, svcca_table, tuple(spreads.tolist()))


def activations(encoder: Encoder, images: Tensor) -> tuple[Tensor, list[Layer]]:
    """The features, and each block's output. Where no block gives one tensor, the features stand in."""
    names = {module: name for name, module in encoder.named_modules() if name in encoder.block_ends}
    found = {}

    def keep(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor):  # Cloned, as the next layer may work in place.
            found[names[module].removeprefix("net.")] = as_map(encoder, output).clone()

    hooks = [module.register_forward_hook(keep) for module in names]
    features = encoder(images)
    for hook in hooks:
        hook.remove()
    return features, list(found.items()) or [("features", features[:, :, None, None])]


def _as_deep(layers: list[Layer], layer: int, depth: int) -> Layer:
    """The one that lies as far through `layers` as `layer` does through `depth` of them."""
    return layers[round(layer * (len(layers) - 1) / max(depth - 1, 1))]


def _random_encoder(backbone: str, architecture: Architecture | None, shards: Shards) -> Encoder:
    size, _, channels = shards.shape
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(RANDOM_SEED)
        return Encoder(backbone, channels, size, architecture)
