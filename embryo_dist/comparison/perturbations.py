"""Ways to take one visual characteristic from an image, after Nauta et al. 2020."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.models.encoder import as_images
from embryo_dist.shards.reading import Pixels

THINNEST_BAR = 4  # Pixels.


@dataclass(frozen=True)
class Perturbation:
    name: str
    strength: float
    unit: str
    """What the strength counts."""
    change: Callable[[Tensor, float], Tensor]

    def __call__(self, images: Tensor) -> Tensor:
        """Perturb images [n, channels, size, size] in 0..1, each whatever the others are."""
        return self.change(images, self.strength).contiguous(memory_format=torch.channels_last)


def perturbations(stored: Preprocessing, texture_window: int) -> list[Perturbation]:
    """Each characteristic that such images have, over its grid of strengths."""
    colour = stored.colour and stored.channels == 3
    grids: list[tuple[str, Callable[[Tensor, float], Tensor], tuple[float, ...], str]] = [
        ("contrast", partial(contrast, colour=colour), (0.25, 0.5, 0.75), "share of the mean grey")
    ]
    if colour:
        grids += [
            ("saturation", saturation, (0.25, 0.5, 1), "share of the grey image"),
            ("hue", transforms.adjust_hue, (0.125, 0.25, 0.5), "turns of the colour wheel"),
        ]
    elif stored.channels > 1:
        grids += [
            ("plane blend", plane_blend, (0.25, 0.5, 1), "share of the central plane"),
            ("plane shift", plane_shift, (0.25, 0.5, 1), "planes of refocusing"),
        ]
    grids += [
        ("texture", partial(texture, colour=colour, window=texture_window), (5, 10, 15), "denoising h"),
        ("shape", shape, _bar_counts(stored.size), "bars rolled sideways"),
    ]
    return [
        Perturbation(name, strength, unit, change) for name, change, grid, unit in grids for strength in grid
    ]


def _bar_counts(size: int) -> tuple[int, ...]:
    """5, 10 and 25, or fewer in a small image, where such thin bars would be a texture of their own."""
    most = min(25, size // THINNEST_BAR)
    return tuple(sorted({max(round(most * share), 2) for share in (0.2, 0.4, 1)}))


def contrast(images: Tensor, strength: float, *, colour: bool) -> Tensor:
    grey = transforms.rgb_to_grayscale(images) if colour else images
    return images.lerp(grey.mean((1, 2, 3), keepdim=True), strength)


def saturation(images: Tensor, strength: float) -> Tensor:
    return images.lerp(transforms.rgb_to_grayscale(images), strength)


def plane_blend(stacks: Tensor, strength: float) -> Tensor:
    """Take away what the outer planes add to the central one."""
    return stacks.lerp(stacks[:, stacks.shape[1] // 2, None], strength)


def plane_shift(stacks: Tensor, strength: float) -> Tensor:
    """Move each plane towards the one above, as if the focus had drifted."""
    return stacks.lerp(torch.cat([stacks[:, 1:], stacks[:, -1:]], 1), strength)


def texture(images: Tensor, strength: float, *, colour: bool, window: int) -> Tensor:
    pixels = (images * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()
    # OpenCV gives an image this small to one thread.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        smooth = list(pool.map(partial(denoise, h=strength, colour=colour, window=window), pixels))
    return as_images(torch.as_tensor(np.stack(smooth), device=images.device))


def denoise(pixels: Pixels, *, h: float, colour: bool, window: int) -> Pixels:
    """Non-local means on one sample [size, size, channels], with focal planes kept apart."""
    if colour:
        return np.flip(cv2.fastNlMeansDenoisingColored(np.flip(pixels, 2), None, h, h, 7, window), 2)  # BGR
    return np.dstack([cv2.fastNlMeansDenoising(plane, None, h, 7, window) for plane in cv2.split(pixels)])


def shape(images: Tensor, strength: float) -> Tensor:
    """Cut into `strength` horizontal bars, and roll them by 5 to 10 pixels, alternately left and right."""
    bars = int(strength)
    shifts = np.random.default_rng(0).integers(5, 10, bars, endpoint=True) * (-1) ** np.arange(bars)
    return torch.cat(
        [bar.roll(int(shift), 3) for bar, shift in zip(images.tensor_split(bars, 2), shifts, strict=True)], 2
    )
