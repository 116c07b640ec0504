"""Run an encoder over samples, each exactly once however many ranks share the work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from embryo_dist.distributed.collectives import gather
from embryo_dist.distributed.world import World
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.terminal import Progress

Reader = Callable[[NDArray[np.int64]], Tensor | NDArray[np.uint8]]
"""Gives the stored pixels of some rows, as `Shards.read` does."""

FLIPS: tuple[list[int], ...] = ([], [-1], [-2], [-2, -1])
PIXELS_AT_ONCE = {"cpu": 16 * 224**2, "cuda": 128 * 224**2}


def samples_at_once(device: torch.device, size: int, views: int) -> int:
    """How many samples of this side to score together, with so many views of each."""
    return max(PIXELS_AT_ONCE[device.type] // (views * max(size, 32) ** 2), 1)


def repeatable() -> AbstractContextManager[object]:
    """Convolutions in full precision, by algorithms that no timing chose."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)


def symmetries(images: Tensor) -> Tensor:
    """The 8 flips and quarter turns, [8 × n, ...]: each of FLIPS, then each again after transposing."""
    views = [side.flip(axes) for side in (images, images.mT) for axes in FLIPS]
    return torch.cat(views).contiguous(memory_format=torch.channels_last)


def over_symmetries(network: nn.Module, images: Tensor) -> Tensor:
    """The mean output over the symmetries: an embryo has no way up."""
    outputs: Tensor = network(symmetries(images))
    return outputs.unflatten(0, (8, -1)).mean(0)


def features(
    encoder: Encoder,
    read: Reader,
    rows: NDArray[np.int64],
    world: World,
    *,
    symmetric: bool,
    bf16: bool = False,
) -> Tensor:
    """The features of `rows`, [rows, width] on the CPU of every rank. `encoder` is on `world.device`.

    Scores that users see come from `symmetric` features in full fp32, so that they repeat on any device.
    """
    return features_by_view(encoder, read, rows, world, symmetric=symmetric, bf16=bf16)[:, -1].contiguous()


@torch.no_grad()
def features_by_view(
    encoder: Encoder,
    read: Reader,
    rows: NDArray[np.int64],
    world: World,
    *,
    symmetric: bool,
    bf16: bool = False,
    show_progress: bool = True,
) -> Tensor:
    """[rows, 1 or 2, width]: the features of the plain view and, if `symmetric`, the mean over all 8."""
    mine = rows[world.share(len(rows))]
    at_once = samples_at_once(world.device, encoder.size, 8 if symmetric else 1)
    found = torch.empty(len(mine), 1 + symmetric, encoder.width, device=world.device)
    with (
        Progress("scoring", len(mine)) if show_progress else nullcontext() as progress,
        torch.autocast(world.device.type, torch.bfloat16, enabled=bf16),
        repeatable(),
    ):
        for start in range(0, len(mine), at_once):
            images = as_images(torch.as_tensor(read(mine[start : start + at_once]), device=world.device))
            outputs = encoder(symmetries(images) if symmetric else images).unflatten(0, (-1, len(images)))
            found[start : start + at_once, 0] = outputs[0]
            found[start : start + at_once, -1] = outputs.mean(0)
            if progress:
                progress.advance(len(images))
            world.watchdog.beat()
    return gather(found.flatten(1), world.counts(len(rows))).cpu().unflatten(1, found.shape[1:])
