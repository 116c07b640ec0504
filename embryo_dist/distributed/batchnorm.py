"""BatchNorm over the images of all ranks. Unlike SyncBatchNorm it runs on CPU, and it compiles."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from embryo_dist.distributed.collectives import sum_over_ranks


@dataclass
class BatchCounts:
    """How many real images a forward pass holds. A rank with none runs on blank ones of weight 0."""

    here: int = 1
    everywhere: int = 1
    blanks: int = 1
    """How many images such a rank runs on."""

    def values(self, x: Tensor) -> int:
        """How many values a channel of `x` has over all ranks. Dimension 0 may hold tokens as well."""
        return x.numel() // x.shape[1] * self.everywhere // (self.here or self.blanks)


def global_stats(mean: Tensor, variance: Tensor, batch_counts: BatchCounts) -> tuple[Tensor, Tensor]:
    """The mean and variance over all ranks, from each rank's own, in one collective."""
    wide = mean.double()  # The variance is a small difference of large numbers.
    mean_x, mean_x2 = sum_over_ranks(
        torch.stack([wide, variance + wide**2]) * (batch_counts.here / batch_counts.everywhere)
    )
    return mean_x.to(mean.dtype), (mean_x2 - mean_x**2).clamp_min(0).to(mean.dtype)


@torch.no_grad()
def update_running_stats(norm: _BatchNorm, mean: Tensor, variance: Tensor, count: int) -> None:
    """Move the running statistics towards those of a batch of `count` values a channel."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (count / max(count - 1, 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)


class GlobalBatchNorm(_BatchNorm):
    def __init__(self, local: _BatchNorm, batch_counts: BatchCounts) -> None:
        super().__init__(local.num_features, local.eps, local.momentum, local.affine)
        self.load_state_dict(local.state_dict(keep_vars=True), strict=False, assign=True)
        self.act = getattr(local, "act", nn.Identity())  # timm's BatchNormAct2d
        self.batch_counts = batch_counts

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = global_stats(*_statistics(x.detach(), self.weight), self.batch_counts)
        count = self.batch_counts.values(x)
        update_running_stats(self, mean, variance, count)
        weighted = self.batch_counts.here > 0
        return self.act(
            _Normalise.apply(x, self.weight, self.bias, mean, variance, self.eps, weighted / count)
        )


def make_global(module: nn.Module, batch_counts: BatchCounts) -> None:
    """Replace each BatchNorm that is being trained. Parameters and their names stay."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm) and child.training:
            setattr(module, name, GlobalBatchNorm(child, batch_counts))
        else:
            make_global(child, batch_counts)


def _statistics(x: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():  # The fused kernel below has no decomposition.
        variance, mean = torch.var_mean(x.to(like.dtype), [0, *range(2, x.ndim)], correction=0)
        return mean, variance
    return torch.batch_norm_update_stats(x, torch.zeros_like(like), torch.zeros_like(like), 0.0)


class _Normalise(torch.autograd.Function):
    """The gradient includes the paths through the mean and variance, and so through every rank."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        weight_per_value: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.eps, ctx.weight_per_value = eps, weight_per_value
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        inv_std = (variance + ctx.eps).rsqrt()
        _, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, None, None, mean, inv_std, True, ctx.eps, [False, True, True]
        )
        scale = weight * inv_std
        slope, offset = sum_over_ranks(torch.stack([d_weight, d_bias])) * (scale * -ctx.weight_per_value)
        d_x = F.batch_norm(x, mean, variance, slope, offset, eps=ctx.eps)
        d_x.addcmul_(gradient, scale.view(-1, *[1] * (x.ndim - 2)))
        return d_x, d_weight, d_bias, None, None, None, None
