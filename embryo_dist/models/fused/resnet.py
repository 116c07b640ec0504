"""The network as a chain of units, with an autograd node for each block so that DDP can reduce as it goes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from embryo_dist.models.encoder import Encoder
from embryo_dist.models.fused.stem import Stem
from embryo_dist.models.fused.units import Gradient, Unit, wait_for_side_stream


def encode(encoder: Encoder, images: Tensor) -> Tensor:
    """`Encoder.forward` for an encoder that `fits`, in autocast's precision. Images get no gradient."""
    net: Any = encoder.net
    device = images.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else images.dtype
    with torch.autocast(device, enabled=False):
        x = torch.empty_like(images, dtype=dtype, memory_format=torch.channels_last)
        torch.addcmul(-encoder.mean / encoder.std, images, 1 / encoder.std, out=x)
        blocks = [net.get_submodule(name) for name in block_names(encoder)]
        return net.forward_head(through(blocks, x))


def block_names(encoder: Encoder) -> list[str]:
    """The module paths of the stem ("", the ResNet itself) and of each bottleneck block."""
    stages = {stage: getattr(encoder.net, stage) for stage in ("layer1", "layer2", "layer3", "layer4")}
    return ["", *(f"{stage}.{index}" for stage, blocks in stages.items() for index in range(len(blocks)))]


def through_timm(blocks: list[Any], x: Tensor) -> Tensor:
    """What `through` computes, by timm's own modules."""
    for block in blocks:
        x = block.maxpool(block.act1(block.bn1(block.conv1(x)))) if hasattr(block, "maxpool") else block(x)
    return x


def through(blocks: list[nn.Module], x: Tensor) -> Tensor:
    """Run bottleneck blocks in turn. Of a whole ResNet in the list, only the stem is run."""
    x, previous = x.permute(0, 2, 3, 1).contiguous(), None
    for block, units in zip(blocks, _units(blocks, x), strict=True):
        parameters = [parameter for unit in units for parameter in unit.parameters]
        x, previous = _Block.apply(x, previous, units, block is blocks[-1], *parameters), units[-1]
    return x.permute(0, 3, 1, 2)


def _units(blocks: list[nn.Module], x: Tensor) -> Iterator[list[Unit]]:
    """One kernel casts all the weights, and one clears all the sums."""
    layers = [_layers(block) for block in blocks]
    masters = [conv.weight.detach() for block in layers for _, conv, _, _ in block]
    weights = [torch.empty_like(master, dtype=x.dtype) for master in masters]
    torch._foreach_copy_(weights, masters)
    widest = max(max(master.shape[:2]) for master in masters)
    shares = zip(weights, x.new_zeros(len(weights), 4, 2 * widest, dtype=torch.float64), strict=True)
    for block in layers:
        yield [kind(conv, norm, *next(shares), relu) for kind, conv, norm, relu in block]


def _layers(block: Any) -> list[tuple[type[Unit], Any, Any, bool]]:
    if hasattr(block, "maxpool"):
        return [(Stem, block.conv1, block.bn1, True)]
    shortcut = [(Unit, block.downsample[0], block.downsample[1], False)] if block.downsample else []
    main = (block.conv1, block.bn1), (block.conv2, block.bn2), (block.conv3, block.bn3)
    return [*shortcut, *((Unit, conv, norm, True) for conv, norm in main)]


class _Block(torch.autograd.Function):
    """One block. Its backward pass ends with the `relu_backward` of `previous`, the unit before the block.

    So the gradient that reaches any block but the last has already been through that block's final ReLU.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, previous: Unit | None, units: list[Unit], last: bool, *_: Tensor
    ) -> Tensor:
        ctx.state = previous, units, last
        if len(units) == 1:
            return units[0].forward(x)
        *shortcut, first, second, third = units
        residual = shortcut[0].forward(x) if shortcut else x
        # Return an alias: `third` keeps its output, which would make a reference cycle through `ctx`.
        return third.forward(second.forward(first.forward(x)), residual).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        previous, units, last = ctx.state
        del ctx.state
        if last:
            g = units[-1].relu_backward(Gradient(g.contiguous()))
        d_x = None
        if len(units) == 1:
            units[0].backward(g)
        else:
            *shortcut, first, second, third = units
            gradient = first.backward(
                first.relu_backward(second.backward(second.relu_backward(third.backward(g))))
            )
            for unit in shortcut:
                unit.share_relu_backward(third, g)
                skipped = unit.backward(g)
            if ctx.needs_input_grad[0]:
                skip, stride = (skipped.materialize(), shortcut[0].conv.stride[0]) if shortcut else (g, 1)
                d_x = gradient.materialize(skip, stride, previous)
        wait_for_side_stream(g)
        return d_x, None, None, None, *(found for unit in units for found in (unit.d_weights, *unit.d_norm))
