"""Collectives with exact gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so the gradient of a term is the sum of what all ranks find."""

    @staticmethod
    def forward(ctx: Any, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradient)


def sum_over_ranks(term: Tensor) -> Tensor:
    return _Sum.apply(term) if dist.is_initialized() else term


def gather(rows: Tensor, counts: Sequence[int]) -> Tensor:
    """Every rank's rows [count, width], in rank order. Ranks may have different `counts`, or none."""
    if len(counts) == 1:
        return rows
    rank = dist.get_rank()
    return sum_over_ranks(torch.nn.functional.pad(rows, (0, 0, sum(counts[:rank]), sum(counts[rank + 1 :]))))
