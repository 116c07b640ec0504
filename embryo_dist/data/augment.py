"""Augmentation: drawn on the host as a few numbers a view, and applied to a whole batch on the device."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from embryo_dist.models.encoder import as_images

Uniforms = NDArray[np.float64]
Draws = NDArray[np.float64]

UNIFORMS = 16
"""How many uniform numbers decide one view."""

# The columns of a view's draw.
AFFINE, CONTRAST, GAIN, BLUR, COLOUR = slice(0, 6), 6, 7, 8, slice(9, 18)

_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def draw_paya(uniforms: Uniforms) -> Draws:
    """A flip, a rotation and a change of contrast, each with probability 0.2."""
    flips, axis, rotates, angle, contrasts, contrast = uniforms.T[:6]
    cos, sin = np.cos(turn := np.where(rotates < 0.2, angle * math.tau, 0)), np.sin(turn)
    x, y = (np.where((flips < 0.2) & side, -1, 1) for side in (axis < 0.5, axis >= 0.5))
    centred = np.zeros(len(uniforms))
    affine = [x * cos, -y * sin, centred, x * sin, y * cos, centred]
    return np.stack([*affine, np.where(contrasts < 0.2, 0.8 + 0.4 * contrast, 1)], 1)


def draw_simclr(uniforms: Uniforms, *, colour: bool) -> Draws:
    """A resized crop, flips, intensity and blur; for colour images, saturation, hue and greyscale too."""
    area, aspect, left, top, flip_x, flip_y, jitters, contrast, gain, blurs, blur, *tints = uniforms.T
    area, aspect = 0.2 + 0.8 * area, (4 / 3) ** (2 * aspect - 1)
    width, height, upright = np.sqrt(area * aspect).clip(max=1), np.sqrt(area / aspect).clip(max=1), 0 * area
    affine = [
        *(np.where(flip_x < 0.5, -width, width), upright, (1 - width) * (2 * left - 1)),
        *(upright, np.where(flip_y < 0.5, -height, height), (1 - height) * (2 * top - 1)),
    ]

    def jitter(uniform: Uniforms, reach: float) -> Draws:
        return np.where(jitters < 0.8, reach * (2 * uniform - 1), 0)

    sigma = np.where(blurs < 0.5, 0.1 + 1.9 * blur, 0) / 224  # As a fraction of the side.
    draws = np.stack([*affine, 1 + jitter(contrast, 0.4), 1 + jitter(gain, 0.4), sigma], 1)
    if not colour:
        return draws
    saturation, hue, greys = tints[:3]
    chroma = (greys >= 0.2) * (1 + jitter(saturation, 0.4)) * np.exp(1j * math.tau * jitter(hue, 0.1))
    in_yiq = np.zeros((len(draws), 3, 3))
    in_yiq[:, 0, 0] = 1
    in_yiq[:, 1:, 1:] = np.stack([chroma.real, -chroma.imag, chroma.imag, chroma.real], 1).reshape(-1, 2, 2)
    return np.hstack([draws, (np.linalg.inv(_YIQ) @ in_yiq @ _YIQ).reshape(-1, 9)])


def augment(pixels: Tensor, draws: Tensor) -> Tensor:
    """Views [n × views, channels, size, size] of `pixels`, from `draws` [n, views, columns].

    Only the columns that the draws have are applied. All planes of a view share one geometry.
    """
    images = as_images(pixels[:, None].expand(-1, draws.shape[1], -1, -1, -1).flatten(0, 1))
    draws = draws.flatten(0, 1)
    images = _warp(images, draws[:, AFFINE])
    grey = images.mean((1, 2, 3), keepdim=True)
    images = torch.lerp(grey, images, draws[:, CONTRAST, None, None, None])
    if draws.shape[1] > GAIN:
        images = _blur(images * draws[:, GAIN, None, None, None], draws[:, BLUR])
    if draws.shape[1] > COLOUR.start:
        images = (draws[:, COLOUR].reshape(-1, 3, 3, 1, 1) * images[:, None]).sum(2)
    return images.clamp(0, 1).contiguous(memory_format=torch.channels_last)


def _warp(images: Tensor, affine: Tensor) -> Tensor:
    size = images.shape[-1]
    across = (2 * torch.arange(size, device=images.device, dtype=images.dtype) + 1) / size - 1
    x, y, shift = affine.reshape(-1, 1, 1, 2, 3).unbind(-1)
    grid = x * across[:, None] + (y * across[:, None, None] + shift)  # [views, size, size, 2]
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of each view's own width, as one banded matrix on either side."""
    size = images.shape[-1]
    places = torch.arange(size, device=images.device, dtype=images.dtype) / size
    distances = (places[:, None] - places) / sigma.clamp_min(1e-6)[:, None, None, None]
    weights = (-0.5 * distances.square()).masked_fill(distances.abs() > 4, -math.inf).softmax(-1)
    return weights @ images @ weights.mT
