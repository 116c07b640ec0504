"""Start this node's ranks, pass on what the first one reports, and end them all if one fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from threading import Event
from typing import Any, TypeVar

from embryo_dist.distributed.gpus import count_gpus, shares_gpus
from embryo_dist.distributed.signals import STOP, stop_request
from embryo_dist.distributed.watchdog import SECONDS_TO_ANSWER, SLOW_SECONDS, TICK, stalled
from embryo_dist.distributed.world import STORE_VARIABLE, World, is_rank, joined
from embryo_dist.errors import FastPathFailed, Interrupted, PeerLost, UserError
from embryo_dist.threads import cores

Options = TypeVar("Options")
Metrics = dict[str, Any]

FROZEN_SECONDS = 60.0
"""The least time without a sign of life for which a rank is given up."""


@dataclass(eq=False)
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    channel: Connection
    silence: float = -SLOW_SECONDS
    """Seconds since it was last heard from. It starts with time in hand, for its imports."""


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
    return int(os.environ["WORLD_SIZE"]) if is_rank() else count_devices(wanted) * _nodes()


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
    if is_rank() or (devices * _nodes() == 1 and not grouped):
        with joined(stall_timeout, _print) as world:
            yield from (line for line in work(options, world) if world.is_main)
        return
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory() as scratch, stop_request() as stop:
        try:
            for local_rank in range(devices):
                ranks.append(_start(local_rank, devices, scratch))
                ranks[-1].channel.send((work, options, stall_timeout))
            yield from _supervise(ranks, stop, stall_timeout)
        finally:
            for rank in ranks:
                rank.process.kill()
            for rank in ranks:
                with suppress(subprocess.TimeoutExpired):  # Nothing ends a process that is stuck in a driver.
                    rank.process.wait(FROZEN_SECONDS / len(ranks))
                rank.channel.close()


def _supervise(ranks: list[_Rank], stop: Event, stall_timeout: float) -> Iterator[Metrics]:
    running, stopping = list(ranks), False
    while running:
        if stop.is_set():
            stop.clear()
            stopping = True
            for rank in ranks:
                rank.process.send_signal(signal.SIGUSR1)
        began = time.monotonic()
        ready = wait([rank.channel for rank in running], TICK)
        waited = min(time.monotonic() - began, TICK)  # No more, if the whole job was suspended.
        for rank in list(running):
            rank.silence += waited
            message = _receive(rank) if rank.channel in ready else ""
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


def _nodes() -> int:
    return int(os.environ.get("NNODES", 1))


def _start(local_rank: int, devices: int, scratch: str) -> _Rank:
    number = int(os.environ.get("NODE_RANK", 0)) * devices + local_rank
    environment = {
        "OMP_NUM_THREADS": str(max(cores() // devices, 1)),
        **({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if _nodes() == 1 else {}),
        **os.environ,
        **({STORE_VARIABLE: f"file://{scratch}/store"} if _nodes() == 1 else {}),
        "RANK": str(number),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(devices * _nodes()),
        "LOCAL_WORLD_SIZE": str(devices),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    ours, theirs = Pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)  # Inherited: a signal waits for the rank's handler.
    try:
        command = [sys.executable, "-P", "-m", "embryo_dist.distributed.rank", str(theirs.fileno())]
        process = subprocess.Popen(
            command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
        )
        return _Rank(number, process, ours)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()


def _receive(rank: _Rank) -> Metrics | str | Exception | None:
    """A rank's next line, a sign of life, its failure, or None once it has finished."""
    rank.silence = 0.0
    try:
        message: Metrics | str | Exception | None = rank.channel.recv()
    except (EOFError, ConnectionError):
        status = rank.process.wait()
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return UserError(
            f"Rank {rank.number} {how}, so all were stopped: the same command resumes from the last "
            "checkpoint."
        )
    return message


def _root_cause(failure: Exception, others: list[_Rank]) -> Exception:
    """One rank's end breaks the others' collectives, and their complaints may arrive first."""
    time.sleep(0.2)
    failures = [failure]
    for rank in others:
        while rank.channel.poll():
            if isinstance(message := _receive(rank), Exception):
                failures.append(message)
                break
    return min(
        failures, key=lambda each: (isinstance(each, PeerLost), not isinstance(each, UserError | OSError))
    )
