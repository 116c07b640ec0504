"""Try a backbone on the meta device, which takes no memory, to refuse it before any GPU work."""

import warnings
from functools import cache

import timm
import torch
from torch import Tensor

from embryo_dist.errors import UserError, in_a_line
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks.architecture import Architecture


@cache
def dry_run(
    backbone: str, channels: int, size: int, unfreeze: int | str, architecture: Architecture | None = None
) -> frozenset[str]:
    """Returns the parameters on which the features do not depend: DDP would wait for their gradients."""
    try:
        with torch.device("meta"), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            encoder = Encoder(backbone, channels, size, architecture)
            features = encoder(torch.empty(2, size, size, channels).permute(0, 3, 1, 2))
    except UserError:
        raise
    except Exception as error:  # timm's models assert, divide by zero, or leave it to torch to complain.
        published = None if architecture else timm.get_pretrained_cfg(backbone)
        usual = published.input_size[-1] if published else size
        resize = "" if usual == size else f"build the shards with --size {usual}, or "
        raise UserError(
            f"{backbone} does not run on {size} px images of {channels} channels ({in_a_line(error)}): "
            f"{resize}choose another --backbone."
        ) from None
    if not encoder.block_ends or not set(encoder.block_ends) <= dict(encoder.named_modules()).keys():
        raise UserError(
            f"timm does not say where the blocks of {backbone} end, which --unfreeze and Grad-CAM need: "
            "choose another --backbone."
        )
    if features.shape != (2, encoder.width):
        raise UserError(f"{backbone} does not give one feature vector an image: choose another --backbone.")
    used = _leaves(features)
    encoder.unfreeze(unfreeze)
    return frozenset(name for name, value in encoder.named_parameters() if value not in used)


def _leaves(output: Tensor) -> set[Tensor]:
    """The tensors that would get a gradient from `output`."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
