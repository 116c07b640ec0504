"""An encoder's inner layers as maps, however its family lays them out."""

import math

from torch import Tensor

from embryo_dist.models.encoder import Encoder


def as_map(encoder: Encoder, output: Tensor) -> Tensor:
    """A layer's output for square images, as [images, channels, side, side]."""
    if output.ndim == 3:  # [images, tokens, channels], the patches last
        patches = output.shape[1] - getattr(encoder.net, "num_prefix_tokens", 0)
        if not patches or math.isqrt(patches) ** 2 != patches:  # XCiT and CaiT add their class token later.
            patches = math.isqrt(output.shape[1]) ** 2
        return output[:, -patches:].mT.unflatten(2, (math.isqrt(patches), -1))
    _, first, second, third = output.shape
    channels_last = first == second and (second != third or getattr(encoder.net, "output_fmt", "") == "NHWC")
    return output.permute(0, 3, 1, 2) if channels_last else output
