"""This process's place among the ranks."""

import atexit
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from embryo_dist.distributed.gpus import count_gpus, nccl_environment, shares_gpus
from embryo_dist.distributed.signals import stop_request
from embryo_dist.distributed.watchdog import Watchdog
from embryo_dist.errors import Stalled

T = TypeVar("T")

STORE_VARIABLE = "EMBRYO_DIST_STORE"


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: dist.ProcessGroup | None = None
    """The same ranks over gloo, for agreeing on things without waiting for a GPU."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Set when a signal asks this rank to stop."""
    watchdog: Watchdog = field(default_factory=Watchdog)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def counts(self, total: int) -> list[int]:
        """How many of `total` items each rank takes."""
        return [(total + self.size - 1 - rank) // self.size for rank in range(self.size)]

    def share(self, total: int) -> slice:
        """Which of `total` items this rank takes."""
        counts = self.counts(total)
        return slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.hosts)
        return [bool(vote) for vote in votes]

    def barrier(self) -> None:
        """Wait for every rank. Unlike torch's own barrier, this never involves the GPU."""
        self.any_rank(True)

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        values = [value] * self.size
        if self.hosts:
            dist.all_gather_object(values, value, self.hosts)
        return values


def alone() -> World:
    """One process, on a GPU if there is one."""
    return World(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def is_rank() -> bool:
    """Whether a launcher, ours or torchrun, started this process."""
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


@contextmanager
def joined(stall_timeout: float, report: Callable[[Stalled], None]) -> Iterator[World]:
    """Meet the other ranks, if a launcher started any. If they stall, `report` it and end the process."""
    with stop_request() as stop:
        if not is_rank():
            yield World(alone().device, stop=stop)
            return
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device, watchdog = _device(rank), Watchdog(stall_timeout)
        timeout = timedelta(seconds=watchdog.slow_timeout + 300)  # The watchdog comes first, and says more.
        if not dist.is_initialized():
            on_gpu, store = device.type == "cuda", os.environ.get(STORE_VARIABLE, "env://")
            dist.init_process_group(
                "nccl" if on_gpu else "gloo", store, timeout, size, rank, device_id=device if on_gpu else None
            )
            atexit.register(_leave)
        hosts = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
        with watchdog.watching(hosts, report):
            yield World(device, rank, size, hosts, stop, watchdog)


def _device(rank: int) -> torch.device:
    if not (gpus := count_gpus()):
        return torch.device("cpu")
    os.environ.update(nccl_environment(rank) | os.environ)
    index = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(device := torch.device("cuda", index % gpus if shares_gpus() else index))
    return device


def _leave() -> None:
    # A gloo thread that drops its last tensor while Python shuts down is killed as it waits for the GIL,
    # which aborts the process. The threads end with their group, and DDP holds that in a reference cycle.
    gc.collect()
    dist.destroy_process_group()
