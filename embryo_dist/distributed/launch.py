"""Start this node's ranks, pass on what the first one reports, and end them all if one fails."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import wait
from threading import Event
from typing import Any, TypeVar

from embryo_dist.distributed.child import Child
from embryo_dist.distributed.gpus import count_gpus, shares_gpus
from embryo_dist.distributed.signals import stop_request
from embryo_dist.distributed.watchdog import SECONDS_TO_ANSWER, SLOW_SECONDS, TICK, stalled
from embryo_dist.distributed.world import STORE_VARIABLE, World, is_rank, joined
from embryo_dist.errors import FastPathFailed, Interrupted, PeerLost, UserError
from embryo_dist.threads import cores

Options = TypeVar("Options")
Metrics = dict[str, Any]

FROZEN_SECONDS = 60.0
"""The least time without a sign of life for which a rank is given up."""


class _Rank(Child):
    silence = -SLOW_SECONDS
    """Seconds since it was last heard from. It starts with time in hand, for its imports."""

    def __init__(self, local_rank: int, devices: int, scratch: str) -> None:
        self.number = int(os.environ.get("NODE_RANK", 0)) * devices + local_rank
        environment = {
            "OMP_NUM_THREADS": str(max(cores() // devices, 1)),
            **({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if count_nodes() == 1 else {}),
            **os.environ,
            **({STORE_VARIABLE: f"file://{scratch}/store"} if count_nodes() == 1 else {}),
            "RANK": str(self.number),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(devices * count_nodes()),
            "LOCAL_WORLD_SIZE": str(devices),
        }
        super().__init__("embryo_dist.distributed.rank", environment)

    def receive(self) -> Metrics | str | Exception | None:
        """Its next metrics, a heartbeat, its failure, or None once it has finished."""
        self.silence = 0.0
        for message in self:
            return message
        status = self.process.wait()
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return UserError(
            f"Rank {self.number} {how}, so all were stopped: the same command resumes from the last "
            "checkpoint."
        )


def count_nodes() -> int:
    return int(os.environ.get("NNODES", 1))


def count_devices(wanted: int | None) -> int:
    """How many ranks this node runs."""
    if is_rank():
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = count_gpus()
    if wanted and 0 < gpus < wanted and not shares_gpus():
        raise UserError(
            f"--devices is {wanted}, but only {gpus} GPUs are visible: lower it or ask for more GPUs."
        )
    return wanted or max(gpus, 1)


def count_ranks(wanted: int | None) -> int:
    """How many ranks all nodes run."""
    return int(os.environ["WORLD_SIZE"]) if is_rank() else count_devices(wanted) * count_nodes()


def on_main_node() -> bool:
    """Whether `launch` yields anything in this process."""
    return os.environ.get("RANK" if is_rank() else "NODE_RANK", "0") == "0"


def launch(
    work: Callable[[Options, World], Iterator[Metrics]],
    options: Options,
    devices: int,
    *,
    grouped: bool = False,
    stall_timeout: float = SLOW_SECONDS,
) -> Generator[Metrics, None, None]:
    """Run `work` on every rank, and yield what the first rank yields.

    A lone rank runs in this process, unless it has to be `grouped` as DeepSpeed requires.
    """
    if is_rank() or (devices * count_nodes() == 1 and not grouped):
        with joined(stall_timeout, _print) as world:
            yield from (metrics for metrics in work(options, world) if world.is_main)
        return
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory() as scratch, stop_request() as stop:
        try:
            for local_rank in range(devices):
                ranks.append(_Rank(local_rank, devices, scratch))
                ranks[-1].send((work, options, stall_timeout))
            yield from _supervise(ranks, stop, stall_timeout)
        finally:
            for rank in ranks:
                rank.process.kill()  # All at once, before any can complain of losing another.
            for rank in ranks:
                rank.end(FROZEN_SECONDS / len(ranks))


def _supervise(ranks: list[_Rank], stop: Event, stall_timeout: float) -> Iterator[Metrics]:
    running, stopping = list(ranks), False
    while running:
        if stop.is_set():
            stop.clear()
            stopping = True
            for rank in ranks:
                rank.process.send_signal(signal.SIGUSR1)
        started = time.monotonic()
        ready = wait(running, TICK)
        waited = min(time.monotonic() - started, TICK)  # No more, if the whole job was suspended.
        for rank in list(running):
            rank.silence += waited
            message = rank.receive() if rank in ready else ""
            if isinstance(message, Exception):
                failure = _root_cause(message, [other for other in running if other is not rank])
                if stopping and isinstance(failure, FastPathFailed):
                    raise Interrupted("Stopped: the same command carries on.")
                raise failure
            if message is None:
                running.remove(rank)
            elif isinstance(message, dict):
                yield message
        # The ranks' own watchdogs act sooner, unless this node's are all frozen.
        limit = FROZEN_SECONDS if stopping else max(stall_timeout + 3 * SECONDS_TO_ANSWER, FROZEN_SECONDS)
        if frozen := [rank.number for rank in running if rank.silence > limit]:
            raise stalled(frozen, limit)


def _print(error: Exception) -> None:
    print(f"embryo-dist: {error}", file=sys.stderr, flush=True)


def _root_cause(failure: Exception, others: list[_Rank]) -> Exception:
    """One rank's end breaks the others' collectives, and their complaints may arrive first."""
    time.sleep(0.2)
    failures = [failure]
    for rank in others:
        while rank.poll():
            if isinstance(message := rank.receive(), Exception):
                failures.append(message)
                break
    return min(
        failures, key=lambda each: (isinstance(each, PeerLost), not isinstance(each, UserError | OSError))
    )
