"""The nodes of a job. The first runs the sweep or study, and the others lend it their devices."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from pathlib import Path

from embryo_dist.distributed.signals import stop_request
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.tune.private_ray import ray_process, this_machine
from embryo_dist.tune.trial import Node

SECONDS_TO_MEET = 600.0


def token_file(out: Path) -> Path:
    return out / ".ray" / "token"


def address_for_ray(end: tuple[str, int]) -> str:
    """Nodes that share a machine meet at 127.0.0.1, which Ray would swap for its route to the internet."""
    return "127.0.0.2" if end[0] == "127.0.0.1" else end[0]


@contextmanager
def followers() -> Iterator[list[socket.socket]]:
    """On the first node, a line to each of the others."""
    count = int(os.environ.get("NNODES", 1)) - 1
    with ExitStack() as lines:
        if not count:
            yield []
            return
        with socket.create_server(("", int(os.environ["MASTER_PORT"]))) as server:
            server.settimeout(SECONDS_TO_MEET)
            try:
                met = [lines.enter_context(server.accept()[0]) for _ in range(count)]
            except TimeoutError:
                raise UserError(
                    "Not every node reached the first: check MASTER_ADDR and MASTER_PORT."
                ) from None
        yield met


def follow(out: Path) -> None:
    """On any other node, be a part of the first one's Ray cluster for as long as it has one."""
    with _call_first_node() as line, stop_request() as stop:
        if not (port := line.makefile().readline().strip()):
            return
        ours, theirs = address_for_ray(line.getsockname()), address_for_ray(line.getpeername())
        node = Node(this_machine(), ip=ours, join=f"{theirs}:{port}")
        log = out / f"ray-{os.environ['NODE_RANK']}.log"
        with ray_process(node, token_file(out), log) as ray:
            wait([line, ray])
            # When the head goes, Ray here may notice before we hear the first node hang up.
            if not wait([line], 30):
                raise (Interrupted if stop.is_set() else UserError)(f"Ray stopped on this node: see {log}.")


def _call_first_node() -> socket.socket:
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + SECONDS_TO_MEET
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise UserError("The first node never answered: check MASTER_ADDR and MASTER_PORT.") from None
            time.sleep(0.2)
