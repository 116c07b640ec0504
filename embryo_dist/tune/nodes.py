"""The nodes of a job. The first runs the sweep or study, and the others lend it their devices."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

from embryo_dist.distributed.launch import count_nodes
from embryo_dist.distributed.signals import stop_request
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.tune.ray_process import log_file, ray_process

SECONDS_TO_MEET = 600.0


def address_for_ray(end: tuple[str, int]) -> str:
    """Nodes that share a machine meet at 127.0.0.1, which Ray would swap for its route to the internet."""
    return "127.0.0.2" if end[0] == "127.0.0.1" else end[0]


@contextmanager
def followers() -> Iterator[list[socket.socket]]:
    """On the first node, a connection to each of the others."""
    with ExitStack() as connections:
        met = []
        if count_nodes() > 1:
            with socket.create_server(("", int(os.environ["MASTER_PORT"]))) as server, suppress(TimeoutError):
                server.settimeout(SECONDS_TO_MEET)
                met = [connections.enter_context(server.accept()[0]) for _ in range(1, count_nodes())]
            if not met:
                raise UserError("Not every node reached the first: check MASTER_ADDR and MASTER_PORT.")
        yield met


def follow(out: Path) -> None:
    """On any other node, be a part of the first one's Ray cluster for as long as it has one."""
    with _connect() as first, stop_request() as stop:
        if not (port := first.makefile().readline().strip()):
            return
        head, ip = address_for_ray(first.getpeername()), address_for_ray(first.getsockname())
        with ray_process(out, f"{head}:{port}", ip) as ray:
            wait([first, ray])
            # When the head goes, Ray here may notice before we hear the first node hang up.
            if not wait([first], 30):
                failure = Interrupted if stop.is_set() else UserError
                raise failure(f"Ray stopped on this node: see {log_file(out)}.")


def _connect() -> socket.socket:
    deadline = time.monotonic() + SECONDS_TO_MEET
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        time.sleep(0.2)
    raise UserError("The first node never answered: check MASTER_ADDR and MASTER_PORT.")
