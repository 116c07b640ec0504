"""A convolution with its BatchNorm and ReLU, forwards and backwards. Maps are [n, height, width, channels].

In the backward pass, a unit gets the gradient of its output as a lazy `Gradient`. `relu_backward`
materializes it, applies the ReLU's mask and takes the sums that BatchNorm needs, all in one kernel.
`backward` then computes the gradients of the parameters, and returns the lazy `Gradient` of the input.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from triton.language import constexpr

from embryo_dist.distributed.batchnorm import GlobalBatchNorm
from embryo_dist.models.fused import kernels
from embryo_dist.models.fused.kernels import run


class Gradient(NamedTuple):
    """A gradient that is not computed yet: `g`, `g @ weights`, or `g @ weights + x @ feedback + shift`."""

    g: Tensor
    weights: Tensor | None = None
    folded: tuple[Tensor, Tensor, Tensor] | None = None
    """(x, feedback, shift), from a folded BatchNorm."""

    def materialize(
        self, skip: Tensor | None = None, stride: int = 1, producer: "Unit | None" = None
    ) -> Tensor:
        """Compute it, add a shortcut's gradient `skip`, and go back through the ReLU of `producer`."""
        g, weights, folded = self
        depth = 0 if weights is None else len(weights)
        *relu, sums = producer.relu_inputs() if producer else (None, None, None, 0.0, None)
        in_place = not depth and producer is not None and producer.repeats_relu
        out = g if in_place else g.new_empty(*g.shape[:3], (g if weights is None else weights).shape[-1])
        terms = g, weights, depth, folded, skip, *g.shape[1:3], stride
        run(kernels.relu_backward, out, *terms, *relu, None if in_place else out, sums, depth=depth)
        return out


class Unit:
    """Made anew for each forward pass. `weights` are the convolution's, in the maps' precision."""

    def __init__(
        self, conv: nn.Conv2d, norm: nn.BatchNorm2d, weights: Tensor, zeros: Tensor, relu: bool
    ) -> None:
        self.conv, self.norm, self.floor = conv, norm, 0.0 if relu else -math.inf
        self.weights = weights.flatten(1) if conv.kernel_size == (1, 1) else weights
        self.y_sums, self.g_sums = zeros[:2, : 2 * conv.out_channels]
        self.x_sums, self.shift = zeros[2:]
        self.statistics = norm.weight.new_empty(4, conv.out_channels)
        self.batch_counts = norm.batch_counts if isinstance(norm, GlobalBatchNorm) else None
        self.y: Tensor | None = None
        """The convolution's output. It is never written if BatchNorm is folded in."""
        self.gate: Tensor | None = None

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.conv.weight, self.norm.weight, self.norm.bias

    @property
    def repeats_relu(self) -> bool:
        """Whether `backward` applies the ReLU's mask itself, so that `relu_backward` need not write."""
        return self.gate is None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.weights.ndim == 2:
            out = self._forward_pointwise(x, residual)
        else:
            self.x, self.y = x, self._convolve(x)
            if self.norm.training:
                run(kernels.measure, self.y, self.y, self.y_sums)
            out = self._normalise(self.y, self.y, residual)
        self.gate = None if residual is None else out
        return out

    def relu_inputs(self) -> tuple[Tensor | None, Tensor | None, Tensor, float, Tensor]:
        return self.gate, self.y, self.statistics, self.floor, self.g_sums

    def relu_backward(self, gradient: Gradient) -> Tensor:
        return gradient.materialize(producer=self)

    def share_relu_backward(self, other: "Unit", g: Tensor) -> None:
        """For a shortcut: `g` has been through the ReLU of `other`, the unit that it is added to."""
        if self.y is None:
            self.g_sums[: g.shape[-1]] = other.g_sums[: g.shape[-1]]
        else:
            self.relu_backward(Gradient(g))

    def backward(self, g: Tensor) -> Gradient:
        if self.y is None:
            return self._backward_folded(g)
        self.d_y = torch.empty_like(g)  # Kept alive until the side stream is done with it.
        floor = self.floor if self.repeats_relu else -math.inf
        run(kernels.denormalise, g, g, self.y, floor, self.d_y, *self._bn_stats())
        self._find_weight_gradient()
        if self.weights.ndim == 2:
            return Gradient(self.d_y, self.weights)
        return Gradient(self._convolve_backward(0).permute(0, 2, 3, 1).contiguous())

    def _forward_pointwise(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.conv.stride != (1, 1):
            x = x.view(torch.int64)[:, ::2, ::2].contiguous().view(x.dtype)  # Wide elements copy faster.
        self.x, w, depth = x, self.weights, x.shape[-1]
        out = x.new_empty(*x.shape[:3], len(w))
        if self.norm.training and not folds(out.numel() // len(w), depth, len(w)):
            run(kernels.convolve, out, x, w, depth, out, self.y_sums, None, None, 0.0, depth=depth)
            self.y = out
            return self._normalise(out, out, residual)
        if self.norm.training:
            with side_stream(x):
                run(kernels.measure, x, x, self.x_sums)
            xx, self.yx = _over_rows(x, x), self.statistics.new_empty(w.shape)
            wait_for_side_stream(x)
            run(kernels.fold_statistics, w, w, self.x_sums, xx, self.yx, self.y_sums)
        self._normalise(out, out[:0], None)  # An empty input: this only computes the statistics.
        run(kernels.convolve, out, x, w, depth, out, None, self.statistics, residual, self.floor, depth=depth)
        return out

    def _backward_folded(self, g: Tensor) -> Gradient:
        w, gx = self.weights, _over_rows(g, self.x)
        run(kernels.fold_sums, w, w, gx, self.statistics, self.g_sums)
        self.d_weights = torch.empty_like(self.conv.weight)
        scaled, sloped = torch.empty_like(w), torch.empty_like(w)
        outputs = self.d_weights, scaled, sloped, self.shift
        run(kernels.fold_gradients, w, w, self.x_sums, gx, self.yx, *outputs, *self._bn_stats())
        exact, (channels, inputs) = _over_rows(w, sloped), w.shape
        feedback = exact.to(w.dtype)
        # The rounding, times the mean of x, would be the same error in every pixel, and add up in sums.
        rounding = (exact - feedback).double()
        self.shift[:inputs].addmv_(rounding.T, self.x_sums[:inputs], alpha=channels / g.numel())
        return Gradient(g, scaled, (self.x, feedback, self.shift))

    def _normalise(self, measured: Tensor, y: Tensor, residual: Tensor | None) -> Tensor:
        norm, out = self.norm, torch.empty_like(y)
        images = self.batch_counts.everywhere if self.batch_counts else len(measured)
        self.count = images * measured.shape[1] * measured.shape[2] if norm.training else 0
        self.weighted = not self.batch_counts or self.batch_counts.here > 0
        if self.batch_counts:
            dist.all_reduce(self.y_sums if self.weighted else self.y_sums.zero_())
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
        sums = self.y_sums, self.count, self.statistics
        constants = map(constexpr, (norm.eps, norm.momentum))
        run(kernels.normalise, y, y, residual, self.floor, out, *sums, state, *constants)
        return out

    def _bn_stats(self) -> tuple[tuple[Tensor, ...], int, int]:
        """What BatchNorm's backward pass reads (statistics, sums of g) and writes (its gradients)."""
        global_sums = self.g_sums
        if self.batch_counts:
            dist.all_reduce(global_sums := global_sums.clone())
        self.d_norm = torch.empty_like(self.norm.weight), torch.empty_like(self.norm.bias)
        return (self.statistics, self.g_sums, global_sums, *self.d_norm), self.count, int(self.weighted)

    def _find_weight_gradient(self) -> None:
        like = self.conv.weight
        with side_stream(like):
            if self.weights.ndim == 2:
                self.d_weights = _over_rows(self.d_y, self.x).as_strided(like.shape, like.stride())
            else:
                self.d_weights = torch.empty_like(like).copy_(self._convolve_backward(1))

    def _convolve(self, x: Tensor) -> Tensor:
        y = torch.convolution(x.permute(0, 3, 1, 2), self.weights, None, *self._geometry())
        return y.permute(0, 2, 3, 1).contiguous()

    def _convolve_backward(self, wanted: int) -> Tensor:
        """The gradient of the input (0) or of the weights (1)."""
        maps = self.d_y.permute(0, 3, 1, 2), self.x.permute(0, 3, 1, 2)
        mask = [wanted == 0, wanted == 1, False]
        return torch.ops.aten.convolution_backward(*maps, self.weights, None, *self._geometry(), mask)[wanted]

    def _geometry(self) -> tuple:
        return self.conv.stride, self.conv.padding, self.conv.dilation, False, (0, 0), self.conv.groups


def folds(pixels: int, inputs: int, outputs: int) -> bool:
    """Whether to find the statistics of a 1×1 convolution from its input, and never write its output.

    That saves six passes over the output, and costs some small kernels and products of the weights.
    The thresholds are estimates from counted bytes, not timings.
    """
    return outputs > inputs and pixels >= 90 * inputs and pixels * outputs >= 2**25


def _over_rows(a: Tensor, b: Tensor) -> Tensor:
    """aᵀb, in at least single precision."""
    a, b = a.flatten(0, -2).T, b.flatten(0, -2)
    return torch.mm(a, b, out_dtype=torch.float32) if a.dtype == torch.bfloat16 else a @ b


@contextmanager
def side_stream(tensor: Tensor) -> Iterator[None]:
    """On a GPU, run the block's kernels on a second stream, until `wait_for_side_stream`."""
    side = _stream_for(tensor.device)
    if side:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield


def wait_for_side_stream(tensor: Tensor) -> None:
    if side := _stream_for(tensor.device):
        torch.cuda.current_stream().wait_stream(side)


@cache
def _stream_for(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None
