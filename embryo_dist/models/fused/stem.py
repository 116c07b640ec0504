"""The first unit of a ResNet, whose 3×3 max-pooling of stride 2 is fused with its BatchNorm."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from embryo_dist.models.fused.kernels import add, kernel, norm_slopes, pixel, places, run, through_norm, tile
from embryo_dist.models.fused.units import Unit


class Stem(Unit):
    """BatchNorm and ReLU keep or reverse the order of values, so pooling can come first."""

    repeats_relu = False

    def forward(self, x: Tensor, residual: None = None) -> Tensor:  # type: ignore[override]
        self.x, self.unpooled = x, self._convolve(x)
        images, height, width, channels = self.unpooled.shape
        self.y, self.taps = x.new_empty(2, images, (height + 1) // 2, (width + 1) // 2, channels)
        run(pool, self.y, self.unpooled, height, width, self.norm.weight, self.y, self.taps, self.y_sums)
        return self._normalise(self.unpooled, self.y, None)

    def backward(self, g: Tensor) -> None:  # type: ignore[override]
        y, self.d_y = self.unpooled, torch.empty_like(self.unpooled)
        run(unpool, g, g, self.taps, y, *y.shape[1:3], self.d_y, *self._bn_stats())
        self._find_weight_gradient()


@triton.jit
def _pixel_places(image, i, j, height, width, n, N, live):
    inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
    return places((image * height + i) * width + j, n, N), live & inside[:, None]


@kernel
def pool(Y, height, width, Weight, Chosen, Taps, Sums, M, N, BM, BN, EXACT):
    """Sum Y and Y² and, of each 3×3 window, choose the value that BatchNorm is going to make the largest."""
    m, n, at, live = tile(M, N, BM, BN)
    image, i, j = pixel(m, tl.cdiv(height, 2), tl.cdiv(width, 2))
    weight = tl.load(Weight + n)[None, :]
    best = tl.full((BM, BN), float("-inf"), EXACT)
    chosen, taps = tl.zeros_like(best), tl.zeros_like(best)
    first, second = tl.zeros_like(best), tl.zeros_like(best)
    for tap in tl.static_range(9):
        there, inside = _pixel_places(
            image, 2 * i + tap // 3 - 1, 2 * j + tap % 3 - 1, height, width, n, N, live
        )
        y = tl.load(Y + there, inside, 0.0).to(EXACT)
        wins = inside & (y * weight > best)
        best, chosen, taps = (
            tl.where(wins, y * weight, best),
            tl.where(wins, y, chosen),
            tl.where(wins, tap, taps),
        )
        if tap // 3 > 0 and tap % 3 > 0:  # Windows overlap, but their lower right quarters do not.
            first, second = first + y, second + y * y
    tl.store(Chosen + at, chosen, live)
    tl.store(Taps + at, taps, live)
    add(Sums + n, tl.sum(first, 0))
    add(Sums + N + n, tl.sum(second, 0))


@kernel
def unpool(G, Taps, Y, height, width, Out, bn_stats, count, weighted, M, N, BM, BN, EXACT):
    """From the gradient of the chosen values to that of Y, for the lower right quarter of each window."""
    m, n, _, live = tile(M, N, BM, BN)
    high, wide = tl.cdiv(height, 2), tl.cdiv(width, 2)
    image, i, j = pixel(m, high, wide)
    slopes = norm_slopes(bn_stats, count, weighted, n, N, tl.program_id(0) < N // BN)
    for corner in tl.static_range(4):
        g = tl.zeros((BM, BN), EXACT)
        for down in tl.static_range(corner // 2 + 1):  # The windows that hold this pixel.
            for right in tl.static_range(corner % 2 + 1):
                there, inside = _pixel_places(image, i + down, j + right, high, wide, n, N, live)
                tap = (corner // 2 + 1 - 2 * down) * 3 + corner % 2 + 1 - 2 * right
                g += tl.where(tl.load(Taps + there, inside, 0.0) == tap, tl.load(G + there, inside, 0.0), 0)
        at, inside = _pixel_places(image, 2 * i + corner // 2, 2 * j + corner % 2, height, width, n, N, live)
        tl.store(Out + at, through_norm(g, tl.load(Y + at, inside), slopes), inside)
