"""Start this node's ranks, pass on what the first one reports, and end them all if one fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import torch

from embryo_dist.distributed.signals import STOP, stop_request
from embryo_dist.distributed.world import STORE_VARIABLE, World, is_rank, joined
from embryo_dist.errors import UserError
from embryo_dist.threads import cores

Options = TypeVar("Options")
Line = dict[str, Any]
Ranks = dict[Connection, subprocess.Popen[bytes]]


def count_devices(wanted: int | None) -> int:
    """How many ranks this node runs."""
    if is_rank():
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if wanted and 0 < gpus < wanted:
        raise UserError(
            f"--devices is {wanted}, but only {gpus} GPUs are visible: lower it or ask for more GPUs."
        )
    return wanted or max(gpus, 1)


def count_ranks(wanted: int | None) -> int:
    """How many ranks all nodes run."""
    return int(os.environ["WORLD_SIZE"]) if is_rank() else count_devices(wanted) * _nodes()


def on_leading_node() -> bool:
    """Whether `launch` yields anything in this process."""
    return os.environ.get("RANK" if is_rank() else "NODE_RANK", "0") == "0"


def launch(
    work: Callable[[Options, World], Iterator[Line]], options: Options, devices: int, *, grouped: bool = False
) -> Generator[Line, None, None]:
    """Run `work` on every rank, and yield what the first rank yields.

    A lone rank runs in this process, unless it has to be `grouped` as DeepSpeed requires.
    """
    if is_rank() or (devices * _nodes() == 1 and not grouped):
        with joined() as world:
            yield from (line for line in work(options, world) if world.leads)
        return
    ranks: Ranks = {}
    with tempfile.TemporaryDirectory() as scratch, stop_request() as stop:
        try:
            for local_rank in range(devices):
                channel, process = _start(local_rank, devices, scratch)
                ranks[channel] = process
                channel.send((work, options))
            running = list(ranks)
            while running:
                if stop.is_set():
                    stop.clear()
                    for process in ranks.values():
                        process.send_signal(signal.SIGUSR1)
                ready = wait(running, 0.2)
                for channel in [channel for channel in running if channel in ready]:
                    message = _receive(channel, ranks)
                    if isinstance(message, Exception):
                        raise _root_cause(
                            message, [other for other in running if other is not channel], ranks
                        )
                    if message is None:
                        running.remove(channel)
                    else:
                        yield message
        finally:
            for process in ranks.values():
                process.kill()
            for channel, process in ranks.items():
                process.wait()
                channel.close()


def _nodes() -> int:
    return int(os.environ.get("NNODES", 1))


def _start(local_rank: int, devices: int, scratch: str) -> tuple[Connection, subprocess.Popen[bytes]]:
    environment = {
        "OMP_NUM_THREADS": str(max(cores() // devices, 1)),
        **({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if _nodes() == 1 else {}),
        **os.environ,
        **({STORE_VARIABLE: f"file://{scratch}/store"} if _nodes() == 1 else {}),
        "RANK": str(int(os.environ.get("NODE_RANK", 0)) * devices + local_rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(devices * _nodes()),
        "LOCAL_WORLD_SIZE": str(devices),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    ours, theirs = Pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)  # Inherited: a signal waits for the rank's handler.
    try:
        command = [sys.executable, "-P", "-m", "embryo_dist.distributed.rank", str(theirs.fileno())]
        return ours, subprocess.Popen(
            command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()


def _receive(channel: Connection, ranks: Ranks) -> Line | Exception | None:
    """A rank's next line, its failure, or None once it has finished."""
    try:
        message: Line | Exception | None = channel.recv()
    except (EOFError, ConnectionError):
        status = ranks[channel].wait()
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return UserError(
            f"A rank {how}, so all were stopped: the same command resumes from the last checkpoint."
        )
    return message


def _root_cause(failure: Exception, others: list[Connection], ranks: Ranks) -> Exception:
    """One rank's end breaks the others' collectives, and their complaints may arrive first."""
    time.sleep(0.2)
    messages = [failure, *(_receive(channel, ranks) for channel in others if channel.poll())]
    return next((message for message in messages if isinstance(message, UserError | OSError)), failure)
