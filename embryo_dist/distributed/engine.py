"""What the loop asks of an engine, and the default one: DDP."""

import warnings
from collections.abc import Mapping
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Tensors = dict[str, Tensor]
Weights = Mapping[str, Tensor]
"""A state dict. Looking up a tensor may gather it, so all ranks look up the same ones in the same order."""


class Engine(Protocol):
    """Keeps a network and its optimiser in step over ranks. Every rank makes every call."""

    def forward(self, images: Tensor, last: bool) -> Tensor:
        """`last` marks the final chunk of a step."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradient; after the last chunk, average it over ranks and update the weights."""

    def weights(self) -> Weights:
        """The network's whole state dict."""

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        """One whole tensor of a parameter's optimiser state."""

    def set_moment(self, parameter: nn.Parameter, name: str, value: Tensor) -> None:
        """Overwrite it. The state exists once a step has been taken."""


class DDP:
    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._network, self._optimizer = network, optimizer
        self._wrapped = network
        if dist.is_initialized():
            # `broadcast_buffers` has another name after torch 2.11.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._wrapped = DistributedDataParallel(
                    network, broadcast_buffers=False, gradient_as_bucket_view=True
                )

    def forward(self, images: Tensor, last: bool) -> Tensor:
        if last or not isinstance(self._wrapped, DistributedDataParallel):
            return self._wrapped(images)
        with self._wrapped.no_sync():
            return self._wrapped(images)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()
        if last:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def weights(self) -> Weights:
        return self._network.state_dict()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return self._optimizer.state[parameter][name]

    def set_moment(self, parameter: nn.Parameter, name: str, value: Tensor) -> None:
        self.moment(parameter, name).copy_(value)
