"""Replay a whole step as one CUDA graph: at small batches, launching kernels costs more than running them."""

import gc
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from embryo_dist.data.loader import Batch
from embryo_dist.distributed.collectives import sum_over_ranks
from embryo_dist.errors import FastPathFailed, first_error, in_a_line
from embryo_dist.terminal import say
from embryo_dist.training.fast.self_check import FALLS_BACK, SELF_CHECK
from embryo_dist.training.step import Step


def capturable_stream(device: torch.device) -> AbstractContextManager[object]:
    """The default stream cannot be captured, and DDP remembers the stream that it was made on."""
    return torch.cuda.stream(_stream(device)) if device.type == "cuda" else nullcontext()


@cache  # Each stream has a memory pool of its own, so a process keeps to one.
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay:
    """Takes its first steps eagerly, while cuDNN and DDP settle their plans, and the rest from the graph."""

    def __init__(self, step: Step, optimizer: torch.optim.Optimizer) -> None:
        self._step, self._optimizer = step, optimizer
        self._until_capture = 12 if dist.is_initialized() else 3
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Tensor:
        self._until_capture -= 1
        if self._until_capture == 0:
            if dist.is_initialized():
                self._capture_and_check(batch)
            else:
                self._capture(batch)
        if self._graph is None:
            return self._step(batch)
        for slot, tensor in zip(self._batch.inputs, batch.inputs, strict=True):
            slot.copy_(tensor)
        self._batch.targets.copy_(batch.targets)
        self._graph.replay()
        return self._result.clone()

    def close(self) -> None:
        """NCCL's communicator cannot be destroyed while a graph that uses it lives."""
        if self._graph is not None:
            self._graph.reset()
            self._graph = None

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        """A failure leaves DDP's reducer half-way and can jam the allocator, so these ranks cannot go on."""
        self._batch, cause = batch.map(torch.clone), ""
        graph = self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # Freeing an earlier trial's graph during the capture would spoil it.
        try:
            # Other threads go on using CUDA: those that read ahead, and NCCL's watchdog.
            with torch.cuda.graph(
                graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"
            ):
                self._result = self._step(self._batch)
        except RuntimeError as error:
            if isinstance(first := first_error(error), torch.OutOfMemoryError):
                raise first from None
            cause = in_a_line(first)
        for rank, found in enumerate(self._step.spec.sampler.world.all_gather(cause)):
            if found:
                raise FastPathFailed(
                    f"Capturing the CUDA graph failed on rank {rank} ({found})", "cuda_graph", False
                )
        return graph

    def _capture_and_check(self, batch: Batch) -> None:
        """A graph that holds collectives is kept only if every rank sees it do what the eager step does."""
        world, trained = self._step.spec.sampler.world, self._optimizer.param_groups[0]["params"]
        state = [*self._step.spec.network.state_dict().values()]
        state += [value for moments in self._optimizer.state.values() for value in moments.values()]
        before, start = [tensor.clone() for tensor in state], _flat(trained)

        def undo() -> Tensor:
            update = _flat(trained) - start
            for tensor, value in zip(state, before, strict=True):
                tensor.copy_(value)
            return update

        self._step(batch)
        eager = undo()
        self._capture(batch).replay()
        replayed = undo()
        average = sum_over_ranks(replayed) / world.size
        if world.any_rank(not (_near(replayed, eager, 0.2) and _near(replayed, average, 1e-4)))[0]:
            self.close()
            say(f"{SELF_CHECK} the CUDA graph did not repeat the eager step on every rank, {FALLS_BACK}")
        else:
            say(f"{SELF_CHECK} the CUDA graph repeats the eager step, collectives included")


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
