"""Triton kernels. Each program takes one tile of a matrix with M rows (pixels) and N columns (channels).

Capitalised arguments are pointers, and an argument that is None is compiled away with its step. Tiles add
their column sums [2, N] atomically in float64, so that the order of adding does not show in float32.
`Statistics` is [4, N]: the mean, 1 / std, and the scale and shift that BatchNorm amounts to.
A ReLU is a `floor` of 0, and no ReLU a floor of -inf.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["M", "count", "height", "width", "stride", "weighted"])


def run(function: Any, over: Tensor, *arguments: object, depth: int = 0) -> None:
    """One program for each tile of `over`. `depth` is the inner size of the kernel's product, if any."""
    rows, columns = over.flatten(0, -2).shape
    high, wide, warps, stages = _tiling(function, depth)
    exact = tl.float64 if over.dtype == torch.float64 else tl.float32
    grid = (triton.cdiv(max(rows, 1), high) * (columns // wide),)
    constants = map(tl.constexpr, (high, wide, exact))  # BM, BN and EXACT
    function[grid](*arguments, rows, columns, *constants, num_warps=warps, num_stages=stages)


def _tiling(function: Any, depth: int) -> tuple[int, int, int, int]:
    """Rows, columns, warps and pipeline stages. They spill no registers on sm_90, but are not tuned."""
    if depth:
        return 128, 64, 4, 3
    return (128 if function in (measure, normalise, relu_backward, denormalise) else 32), 64, 4, 1


@triton.jit
def tile(M, N, BM, BN):
    """This program's rows and columns, their places in memory, and which rows exist."""
    m = tl.program_id(0) // (N // BN) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % (N // BN) * BN + tl.arange(0, BN)
    return m, n, places(m, n, N), m[:, None] < M


@triton.jit
def places(m, n, N):
    return m[:, None].to(tl.int64) * N + n[None, :]


@triton.jit
def _add_product(total, A, B, m, n, live, K, down, across):
    """`down` and `across` are the strides of B, which is [K, N]."""
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        a, b = tl.load(A + places(m, k, K), live, 0.0), tl.load(B + k[:, None] * down + n[None, :] * across)
        if b.dtype == tl.float32:
            total = tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")
        else:
            total = tl.dot(a, b, total, out_dtype=total.dtype)
    return total


@triton.jit
def add(Sums, terms):
    tl.atomic_add(Sums, terms.to(tl.float64), sem="relaxed")


@triton.jit
def _add_sums(Sums, y, n, N):
    add(Sums + n, tl.sum(y, 0))
    add(Sums + N + n, tl.sum(y * y, 0))


@triton.jit
def _affine(y, Statistics, n, N):
    return y * tl.load(Statistics + 2 * N + n)[None, :] + tl.load(Statistics + 3 * N + n)[None, :]


@triton.jit
def _activate(Out, z, Residual, floor, at, live):
    if Residual is not None:
        z += tl.load(Residual + at, live)
    tl.store(Out + at, tl.where(z < floor, floor, z), live)  # Unlike `maximum`, this keeps a NaN.


@kernel
def convolve(X, W, K, Out, Sums, Statistics, Residual, floor, M, N, BM, BN, EXACT):
    """A 1×1 convolution. It sums y for BatchNorm or, given statistics, applies BatchNorm and ReLU."""
    m, n, at, live = tile(M, N, BM, BN)
    y = _add_product(tl.zeros((BM, BN), EXACT), X, W, m, n, live, K, 1, K)
    if Sums is not None:
        tl.store(Out + at, y, live)
        _add_sums(Sums, y, n, N)
    else:
        _activate(Out, _affine(y, Statistics, n, N), Residual, floor, at, live)


@kernel
def measure(Y, Sums, M, N, BM, BN, EXACT):
    _, n, at, live = tile(M, N, BM, BN)
    _add_sums(Sums, tl.load(Y + at, live, 0.0).to(EXACT), n, N)


@kernel
def normalise(Y, Residual, floor, Out, Sums, count, Statistics, norm, EPS, MOMENTUM, M, N, BM, BN, EXACT):
    """BatchNorm from the sums of `count` values, or from the running statistics if that is 0."""
    Weight, Bias, RunningMean, RunningVariance, BatchesTracked = norm
    _, n, at, live = tile(M, N, BM, BN)
    y = tl.load(Y + at, live)
    if count > 0:
        each = 1 / count.to(tl.float64)
        first = tl.load(Sums + n) * each
        mean = first.to(EXACT)
        variance = tl.maximum((tl.load(Sums + N + n) * each - first * first).to(EXACT), 0)
    else:
        mean, variance = tl.load(RunningMean + n), tl.load(RunningVariance + n)
    inv_std = tl.rsqrt(variance + EPS)
    scale = tl.load(Weight + n) * inv_std
    shift = tl.load(Bias + n) - mean * scale
    _activate(Out, y * scale[None, :] + shift[None, :], Residual, floor, at, live)

    if tl.program_id(0) < N // BN:  # Only the top row of tiles writes the statistics.
        tl.store(Statistics + n, mean)
        tl.store(Statistics + N + n, inv_std)
        tl.store(Statistics + 2 * N + n, scale)
        tl.store(Statistics + 3 * N + n, shift)
        if count > 0:
            unbiased = variance * count / tl.maximum(count - 1, 1)
            tl.store(RunningMean + n, tl.load(RunningMean + n) * (1 - MOMENTUM) + mean * MOMENTUM)
            tl.store(RunningVariance + n, tl.load(RunningVariance + n) * (1 - MOMENTUM) + unbiased * MOMENTUM)
            tl.store(BatchesTracked, tl.load(BatchesTracked) + 1, tl.program_id(0) == 0)


@kernel
def relu_backward(
    G, W, K, folded, Skip, height, width, stride, Gate, Y, Statistics, floor, Out, Sums, M, N, BM, BN, EXACT
):
    """Compute the gradient g of a ReLU's output, apply the ReLU's mask, and sum g and g (y - mean).

    It is G or G W, plus what a `folded` BatchNorm adds, plus the gradient of a shortcut with this `stride`.
    The mask is where the ReLU's output, `Gate`, is positive. Without `Gate` it is recomputed from Y.
    """
    m, n, at, live = tile(M, N, BM, BN)
    if W is None:
        g = tl.load(G + at, live, 0.0).to(EXACT)
    else:
        g = _add_product(tl.zeros((BM, BN), EXACT), G, W, m, n, live, K, N, 1)
    if folded is not None:
        X, Feedback, Shift = folded
        g = _add_product(g, X, Feedback, m, n, live, N, N, 1)
        g = tl.where(live, g + tl.load(Shift + n).to(EXACT)[None, :], 0)
    if Skip is not None:
        source, taken = m, m < M
        if stride > 1:
            image, i, j = pixel(m, height, width)
            source = (image * tl.cdiv(height, 2) + i // 2) * tl.cdiv(width, 2) + j // 2
            taken &= (i | j) % 2 == 0
        g += tl.load(Skip + places(source, n, N), taken[:, None], 0.0)
    if Y is not None:
        y = tl.load(Y + at, live, 0.0)
    if Gate is not None:
        g = tl.where(tl.load(Gate + at, live, 0.0) > 0, g, 0)
    elif Y is not None:
        g = tl.where(_affine(y, Statistics, n, N) > floor, g, 0)
    if Out is not None:
        tl.store(Out + at, g, live)
    if Sums is not None:
        add(Sums + n, tl.sum(g, 0))
    if Y is not None:
        add(Sums + N + n, tl.sum(g * (y - tl.load(Statistics + n)[None, :]), 0))


@triton.jit
def norm_slopes(bn_stats, count, weighted, n, N, writes_gradients):
    """The gradient of y is `scale (g - drift) + slope (y - mean)`. This also stores BatchNorm's own."""
    Statistics, Sums, AllRanksSums, DWeight, DBias = bn_stats
    mean, inv_std = tl.load(Statistics + n), tl.load(Statistics + N + n)
    scale = tl.load(Statistics + 2 * N + n)
    if writes_gradients:
        tl.store(DWeight + n, tl.load(Sums + N + n).to(mean.dtype) * inv_std)
        tl.store(DBias + n, tl.load(Sums + n))
    each = weighted.to(mean.dtype) / count
    drift = tl.load(AllRanksSums + n).to(mean.dtype) * each
    slope = tl.load(AllRanksSums + N + n).to(mean.dtype) * -each * scale * inv_std * inv_std
    return scale, drift, slope, mean


@triton.jit
def through_norm(g, y, slopes):
    scale, drift, slope, mean = slopes
    return scale[None, :] * (g - drift[None, :]) + slope[None, :] * (y - mean[None, :])


@kernel
def denormalise(G, Y, floor, Out, bn_stats, count, weighted, M, N, BM, BN, EXACT):
    """From the gradient of a ReLU's output to that of its BatchNorm's input."""
    _, n, at, live = tile(M, N, BM, BN)
    g, y = tl.load(G + at, live), tl.load(Y + at, live)
    g = tl.where(_affine(y, bn_stats[0], n, N) > floor, g.to(EXACT), 0)
    slopes = norm_slopes(bn_stats, count, weighted, n, N, tl.program_id(0) < N // BN)
    tl.store(Out + at, through_norm(g, y, slopes), live)


@triton.jit
def pixel(m, height, width):
    return m // width // height, m // width % height, m % width


# The kernels of a folded BatchNorm take tiles of the weights W, which are [outputs, inputs].


@kernel
def fold_statistics(W, XSums, XX, YX, Sums, M, N, BM, BN, EXACT):
    """The sums of y = W x and of y², and yᵀx, from the sums of x and from xᵀx."""
    m, n, at, live = tile(M, N, BM, BN)
    w, yx = tl.load(W + at), _add_product(tl.zeros((BM, BN), EXACT), W, XX, m, n, live, N, N, 1)
    tl.store(YX + at, yx)
    add(Sums + m, tl.sum(w * tl.load(XSums + n).to(EXACT)[None, :], 1))
    add(Sums + M + m, tl.sum(w * yx, 1))


@kernel
def fold_sums(W, GX, Statistics, Sums, M, N, BM, BN, EXACT):
    """The sum of g (y - mean), from gᵀx and the sum of g."""
    m, _, at, _ = tile(M, N, BM, BN)
    add(Sums + M + m, tl.sum(tl.load(W + at) * tl.load(GX + at), 1))
    if tl.program_id(0) % (N // BN) == 0:
        add(Sums + M + m, -tl.load(Sums + m) * tl.load(Statistics + m))


@kernel
def fold_gradients(
    W, XSums, GX, YX, DW, Scaled, Sloped, Shift, bn_stats, count, weighted, M, N, BM, BN, EXACT
):
    """The gradient of W, and the parts of that of x, which is `g Scaled + x Wᵀ Sloped + Shift`."""
    m, n, at, _ = tile(M, N, BM, BN)
    scale, drift, slope, mean = norm_slopes(
        bn_stats, count, weighted, m, M, tl.program_id(0) % (N // BN) == 0
    )
    scale, drift, slope, mean = scale[:, None], drift[:, None], slope[:, None], mean[:, None]
    w, x = tl.load(W + at), tl.load(XSums + n).to(EXACT)[None, :]
    tl.store(DW + at, scale * (tl.load(GX + at) - drift * x) + slope * (tl.load(YX + at) - mean * x))
    scaled, sloped = (scale * w).to(w.dtype), (slope * w).to(w.dtype)
    tl.store(Scaled + at, scaled)
    tl.store(Sloped + at, sloped)
    add(Shift + n, -tl.sum(drift * scaled + mean * sloped, 0))  # As rounded, so that the means cancel.
