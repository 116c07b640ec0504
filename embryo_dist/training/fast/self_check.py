"""Measure a fast encoder against timm's own modules: is it further from fp32 than they are in bf16?

Every rank runs this on its share of a real batch, with BatchNorm's collectives as in training.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from embryo_dist.distributed.engine import Tensors
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import repeatable
from embryo_dist.training.fast.hardware import autocast
from embryo_dist.training.step import statistics_kept

SELF_CHECK, FALLS_BACK = "self-check:", "so training goes on without it"
"""How each line about a check begins, and how one about a failure ends. `doctor` reads them."""

# How many times plain bf16's error is allowed. Rounding opens and shuts ReLUs at random, so one tensor's
# error varies more than a block's.
TENSOR_MARGIN, BLOCK_MARGIN = 2.5, 1.5
NEGLIGIBLE = 1e-3
"""A relative error well under one rounding to bf16. It is added to plain bf16's, which can be zero."""
OUTPUT = "the output"

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Errors:
    """Distances from fp32, relative to its size, of a block's output, gradients and BatchNorm updates."""

    block: str
    fast: dict[str, float]
    plain: dict[str, float]

    @property
    def ratio(self) -> float:
        return sum(self.fast.values()) / sum(self.plain.values())

    @property
    def fault(self) -> str | None:
        """What lies outside the margins. So does anything that is not a number."""
        for name, error in self.fast.items():
            if not error <= TENSOR_MARGIN * self.plain[name]:
                return f"in {self.block}, {name} has {error / self.plain[name]:.1f} times plain bf16's error"
        if not self.ratio <= BLOCK_MARGIN:
            return f"{self.block} has {self.ratio:.1f} times plain bf16's error"
        return None


def whole_encoder(
    encoder: Encoder, encode: Callable[[Encoder, Tensor], Tensor], images: Tensor, real: int, bf16: bool
) -> Iterator[Errors]:
    """The very pass that will train, taken block by block. The first `real` images are not blanks."""
    fast, plain = _errors(encoder, partial(encode, encoder), encoder, images, real, bf16)
    yield Errors("the features", {OUTPUT: fast[OUTPUT]}, {OUTPUT: plain[OUTPUT]})
    paths = {module: path for path, module in encoder.named_modules()}
    for number, block in enumerate(encoder.blocks(), 1):
        owners = {paths[module] for module in block}
        if names := [name for name in fast if name.rpartition(".")[0] in owners]:
            yield Errors(f"block {number}", *({name: side[name] for name in names} for side in (fast, plain)))


def fused_blocks(encoder: Encoder, images: Tensor, real: int) -> Iterator[Errors]:
    """The stem, then each block with the next, from exact inputs: no earlier rounding can hide a fault."""
    from embryo_dist.models.fused import resnet

    def measured(chain: list[str], x: Tensor) -> Errors:
        blocks = [encoder.net.get_submodule(name) for name in chain]

        def fused(x: Tensor) -> Tensor:
            with autocast(x.device, False):
                return resnet.through(blocks, x.bfloat16())

        errors = _errors(encoder, fused, partial(resnet.through_timm, blocks), x, real, bf16=True)
        return Errors(" and ".join(name or "the stem" for name in chain), *errors)

    names = resnet.block_names(encoder)
    x = ((images - encoder.mean) / encoder.std).bfloat16().float()
    yield measured(names[:1], x)
    for first, second in pairwise(names):
        yield measured([first, second], x)
        with torch.no_grad(), statistics_kept(encoder), repeatable():
            x = resnet.through_timm([encoder.net.get_submodule(first)], x).bfloat16().float()


def _errors(
    encoder: Encoder, fast: Forward, timm: Forward, x: Tensor, real: int, bf16: bool
) -> tuple[dict[str, float], dict[str, float]]:
    with repeatable(), _spilling_to_the_host(x.device):
        exact, plain = (_pass(encoder, timm, x, real, rounded) for rounded in (False, True))
    found = _pass(encoder, fast, x, real, bf16)
    ours, theirs = {}, {}
    # Among n values, one ReLU that rounding happens to shut moves the gradients by about 1 / √n.
    negligible = max(NEGLIGIBLE, (exact[OUTPUT].numel() or math.inf) ** -0.5)
    for name in exact | found:
        expected = exact.get(name, x.new_zeros(()))
        differences = [side.get(name, 0) - expected for side in (found, plain)]
        size, our, their = torch.stack([each.double().norm() for each in (expected, *differences)]).tolist()
        size = max(size, their, 1e-30)  # Some gradients are zero but for rounding.
        ours[name], theirs[name] = our / size, their / size + negligible
    return ours, theirs


def _pass(encoder: Encoder, forward: Forward, x: Tensor, real: int, bf16: bool) -> Tensors:
    """The output, the gradients and the changes to the buffers. It leaves the encoder as it was."""
    before = {name: buffer.clone() for name, buffer in encoder.named_buffers()}
    with statistics_kept(encoder):
        with autocast(x.device, bf16):
            output = forward(x)[:real]
        if output.requires_grad:
            # With a mean, as real gradients have: an error that all pixels share then adds up.
            random = torch.Generator(x.device).manual_seed(0)
            direction = torch.randn(output.shape, generator=random, device=x.device) + 0.5
            output.backward(direction.bfloat16().to(output.dtype))
        found = {name: value.grad for name, value in encoder.named_parameters() if value.grad is not None}
        encoder.zero_grad()
        for name, buffer in encoder.named_buffers():
            if not torch.equal(buffer, before[name]):
                found[name] = buffer.double() - before[name]
    return {OUTPUT: output.detach().float(), **found}


def _spilling_to_the_host(device: torch.device) -> AbstractContextManager[object]:
    """A batch that fits a GPU in training may not fit it in fp32."""
    room = 0.6 * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        crowded = room is not None and torch.cuda.memory_allocated(device) > room
        return tensor.detach().cpu() if crowded else tensor.detach(), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))
