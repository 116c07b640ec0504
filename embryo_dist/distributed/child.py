"""A child process and the channel to it. Ranks, Ray and W&B all run in one.

The child imports a module and calls its `main(parent)`, so a user's script needs no `__main__` guard.
"""

import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from embryo_dist.distributed.signals import STOP

SECONDS_TO_DIE = 10.0


class Channel(Connection):
    """Any thread may send. That the other end has gone shows only when receiving."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        os.set_inheritable(descriptor, False)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            super().send(message)

    def __iter__(self) -> Iterator[Any]:
        with suppress(EOFError, OSError):  # A kill can cut the last message short.
            while True:
                yield self.recv()

    def on_hang_up(self, action: Callable[[], object]) -> threading.Thread:
        """Call `action` once the other end has hung up, as it does even at `kill -9`."""
        hang_up = select.poll()
        hang_up.register(self, select.POLLHUP)
        watch = threading.Thread(target=lambda: hang_up.poll() and action(), daemon=True)
        watch.start()
        return watch


class Child(Channel):
    """It starts with the signals of `STOP` blocked, so that one of them waits for the child's handler."""

    def __init__(self, module: str, environment: Mapping[str, str], **options: Any) -> None:
        self._socket, theirs = socket.socketpair()
        super().__init__(os.dup(self._socket.fileno()))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, str(theirs.fileno())],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                **options,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def end(self, seconds: float) -> None:
        """Hang up, which tells the child to end, and kill it if it has not after `seconds`."""
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this is safe while other threads read.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # Nothing ends a process that is stuck in a driver.
            self.process.wait(SECONDS_TO_DIE)


if __name__ == "__main__":
    importlib.import_module(sys.argv[1]).main(Channel(int(sys.argv[2])))
