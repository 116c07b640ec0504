"""The encoder: images in, one feature vector each out."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from embryo_dist.errors import UserError
from embryo_dist.models.networks import cbr, timm_models, transformers_models
from embryo_dist.models.networks.architecture import Architecture


class Encoder(nn.Module):
    """Maps images [n, channels, size, size] in 0..1 to features [n, width]."""

    mean: Tensor
    std: Tensor
    net: Any

    def __init__(
        self,
        backbone: str,
        channels: int,
        size: int,
        architecture: Architecture | None = None,
        weights: Path | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.size, self.architecture = backbone, size, architecture
        self.net, left_out = _network(architecture or timm_models.by_name(backbone), channels, size, weights)
        self.left_out = sorted(left_out)
        """What the file of `weights` held besides this network, such as a decoder."""
        self.width: int = self.net.head_hidden_size  # Not num_features: VGG16's dense layers widen them.
        levels = getattr(self.net, "feature_info", ())
        self.block_ends: list[str] = [f"net.{level.get('module')}" for level in levels]
        """The submodules whose outputs end a block (a stage of a CNN, a layer of a ViT), input first."""
        for name in ("mean", "std"):
            published = torch.tensor(self.net.pretrained_cfg[name], dtype=torch.get_default_dtype())
            fitted = published if len(published) == channels else published.mean().repeat(channels)
            self.register_buffer(name, fitted.view(-1, 1, 1))
        self.eval().to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.net((images - self.mean) / self.std)
        return features

    def blocks(self) -> list[list[nn.Module]]:
        """The modules of each block, input first. Whatever follows the last block belongs to it."""
        names, modules = zip(*self.net.named_modules(prefix="net"), strict=True)
        stops = [names.index(end) + len(list(self.get_submodule(end).modules())) for end in self.block_ends]
        bounds = [0, *stops[:-1], len(modules)]
        blocks = [list(modules[start:stop]) for start, stop in pairwise(bounds)]
        return [block for block in blocks if any(list(module.parameters(recurse=False)) for module in block)]

    def unfreeze(self, count: int | str) -> None:
        """Train the last `count` blocks, or "all". The others, with their BatchNorm, stay as they are.

        BatchNorm is the only module ever put in training mode, which keeps dropout and drop-path off.
        """
        blocks = self.blocks()
        frozen = 0 if isinstance(count, str) else len(blocks) - count
        if frozen < 0:
            raise UserError(f"{self.backbone} has {len(blocks)} blocks, so --unfreeze cannot be {count}.")
        self.eval().requires_grad_(False)
        for block in blocks[frozen:]:
            for module in block:
                module.training = isinstance(module, _BatchNorm)
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(True)


def as_images(pixels: Tensor) -> Tensor:
    """Stored pixels, uint8 [n, size, size, channels], as an encoder takes them (and channels-last)."""
    return pixels.permute(0, 3, 1, 2).to(torch.get_default_dtype()) / 255


def _network(
    architecture: Architecture, channels: int, size: int, weights: Path | None
) -> tuple[Any, set[str]]:
    library: Any = timm_models if architecture.library == "timm" else transformers_models
    if architecture.name in cbr.SHAPES:
        library = cbr
    if weights:
        return library.load(architecture, channels, size, weights)
    return library.create(architecture, channels, size), set()
