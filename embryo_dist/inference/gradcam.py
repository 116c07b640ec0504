"""Grad-CAM: where in an image the evidence for a class lies."""

from weakref import WeakKeyDictionary

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from embryo_dist.models.encoder import as_images
from embryo_dist.models.features import FLIPS, symmetries
from embryo_dist.models.layers import as_map
from embryo_dist.models.saved import Model
from embryo_dist.shards.reading import Pixels
from embryo_dist.stats.bootstrap import Floats

AT_ONCE = 2
_layers: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
"""Each encoder's `_last_spatial_layer`, which a report needs again for every task and fold."""


def grad_cam(model: Model, pixels: Pixels, predictions: Floats, target: int = 0) -> NDArray[np.float32]:
    """For stored `pixels`, a map [n, size, size] in 0..1 of the evidence for each prediction."""
    if model.encoder not in _layers:
        _layers[model.encoder] = _last_spatial_layer(model, pixels.shape[1])
    layer = _layers[model.encoder]
    before, after = sum(model.widths[:target]), sum(model.widths[target + 1 :])
    directions = np.pad(model.card.targets[target].direction(predictions), ((0, 0), (before, after)))
    maps = np.empty(pixels.shape[:3], np.float32)
    for start in range(0, len(pixels), AT_ONCE):
        batch = slice(start, start + AT_ONCE)
        images = as_images(torch.tensor(pixels[batch], device=model.encoder.mean.device))
        # The 8 views that the score averages. Their mean also undoes the shift that strided layers leave.
        each = _evidence(model, layer, symmetries(images), np.tile(directions[batch], (8, 1)))
        each = each.unflatten(0, (2, len(FLIPS), -1))
        upright, transposed = torch.stack([each[:, n].flip(axes) for n, axes in enumerate(FLIPS)]).sum(0)
        heat = (upright + transposed.mT).relu()
        maps[batch] = (heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30)).cpu().numpy()
    return maps


def visible(pixels: Pixels, colour: bool) -> Pixels:
    """One sample as a person would look at it: its colours, or its central plane."""
    return pixels if colour else pixels[..., [pixels.shape[2] // 2] * 3]


def overlay(image: Pixels, heat: NDArray[np.float32]) -> Pixels:
    """`heat` painted over a `visible` image."""
    cover = 0.6 * heat[..., None]
    paint = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]  # BGR
    painted: Pixels = (image * (1 - cover) + paint * cover).astype(np.uint8)
    return painted


@torch.enable_grad()
def _evidence(model: Model, layer: nn.Module, images: Tensor, directions: Floats) -> Tensor:
    """Each pixel's push on the logits along `directions`, [n, size, size]: 0 if `layer` has no map."""
    kept: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, output: object) -> object:
        if not isinstance(output, Tensor):
            return output
        kept.append(output.detach().requires_grad_())
        return kept[-1].clone()  # The next layer may work in place.

    frozen = {name: parameter.detach() for name, parameter in model.named_parameters()}
    with layer.register_forward_hook(keep):
        logits = torch.func.functional_call(model, frozen, images)
    if not logits.requires_grad:
        return torch.zeros_like(images[:, 0])
    (gradient,) = torch.autograd.grad((logits * logits.new_tensor(directions)).sum(), kept[-1])
    activation, gradient = (as_map(model.encoder, tensor) for tensor in (kept[-1].detach(), gradient))
    # What all places share marks none of them, and would leave one class all red and the other blank.
    activation = activation - activation.mean((2, 3), keepdim=True)
    heat = (gradient.mean((2, 3), keepdim=True) * activation).sum(1, keepdim=True)
    return functional.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0]


def _last_spatial_layer(model: Model, size: int) -> nn.Module:
    """The last layer whose places differ in what they add to the score, found by trying them on noise.

    A last block may be one place wide, give several tensors, or be read at its class token alone.
    """
    encoder = model.encoder
    modules, last = dict(encoder.named_modules()), encoder.block_ends[-1]
    layers = [
        modules[name] for name in (last, f"{last}.norm1", *encoder.block_ends[-2:-1]) if name in modules
    ]
    layers += reversed([module for module in modules.values() if isinstance(module, nn.Conv2d)])
    noise = torch.rand(1, len(encoder.mean), size, size, generator=torch.Generator().manual_seed(0))
    noise, first = noise.to(encoder.mean), np.eye(1, sum(model.widths))
    return next((layer for layer in layers if _evidence(model, layer, noise, first).any()), layers[0])
