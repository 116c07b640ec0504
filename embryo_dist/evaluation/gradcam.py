"""Grad-CAM: where in an image the evidence for a class lies."""

import math

import matplotlib
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from embryo_dist.evaluation.scores import Indices
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.saved import Model
from embryo_dist.shards.reading import Pixels

AT_ONCE = 2
FLIPS: tuple[list[int], ...] = ([], [-1], [-2], [-2, -1])


def grad_cam(model: Model, pixels: Pixels, classes: Indices) -> NDArray[np.float32]:
    """For stored `pixels` [n, size, size, channels], a map [n, size, size] in 0..1 for each one's class."""
    maps = np.empty(pixels.shape[:3], np.float32)
    for start in range(0, len(pixels), AT_ONCE):
        batch = slice(start, start + AT_ONCE)
        images = as_images(torch.tensor(pixels[batch], device=model.encoder.mean.device))
        # The 8 views that the score averages. Their mean also undoes the shift that strided layers leave.
        views = torch.cat([side.flip(axes) for side in (images, images.mT) for axes in FLIPS])
        views = views.contiguous(memory_format=torch.channels_last)
        each = _evidence(model, views, np.tile(classes[batch], 8)).unflatten(0, (2, 4, -1))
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
    paint = matplotlib.colormaps["turbo"](heat, bytes=True)[..., :3]
    painted: Pixels = (image * (1 - cover) + paint * cover).astype(np.uint8)
    return painted


@torch.enable_grad()
def _evidence(model: Model, images: Tensor, classes: Indices) -> Tensor:
    """Each pixel's evidence for or against its image's class, [n, size, size]."""
    kept: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, output: object) -> object:
        if not isinstance(output, Tensor):
            return output
        kept.append(output.detach().requires_grad_())
        return kept[-1].clone()  # The next layer may work in place.

    frozen = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for layer in _last_spatial_layers(model.encoder):
        with layer.register_forward_hook(keep):
            logits = torch.func.functional_call(model, frozen, images)
        if kept:
            break
    margins = logits - logits.mean(1, keepdim=True)
    (gradient,) = torch.autograd.grad(margins[range(len(images)), classes.tolist()].sum(), kept[-1])
    activation, gradient = (_as_grid(model.encoder, tensor) for tensor in (kept[-1].detach(), gradient))
    # What all places share marks none of them, and would leave one class all red and the other blank.
    activation = activation - activation.mean((2, 3), keepdim=True)
    heat = (gradient.mean((2, 3), keepdim=True) * activation).sum(1, keepdim=True)
    return functional.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0]


def _last_spatial_layers(encoder: Encoder) -> list[nn.Module]:
    """Where to look, best first. Some of timm's blocks give several tensors, or are never called whole."""
    modules, block = dict(encoder.named_modules()), encoder.block_ends[-1]
    # Where only the class token is read out, patches last matter as they enter the last attention.
    wanted = [f"{block}.norm1", block] if getattr(encoder.net, "global_pool", None) == "token" else [block]
    convolutions = [module for module in modules.values() if isinstance(module, nn.Conv2d)]
    return [modules[name] for name in wanted if name in modules] + convolutions[::-1]


def _as_grid(encoder: Encoder, tensor: Tensor) -> Tensor:
    """A layer's output as [n, channels, height, width]."""
    if tensor.ndim == 3:  # [n, tokens, channels], the patches last
        side = math.isqrt(tensor.shape[1] - getattr(encoder.net, "num_prefix_tokens", 0))
        return tensor[:, -(side**2) :].transpose(1, 2).reshape(len(tensor), -1, side, side)
    return tensor.permute(0, 3, 1, 2) if getattr(encoder.net, "output_fmt", None) == "NHWC" else tensor
