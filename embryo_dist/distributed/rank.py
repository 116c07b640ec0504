"""The process that `launch` starts for each rank."""

import contextlib
import os
import pickle
import re
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from embryo_dist import importing
from embryo_dist.errors import PeerLost, UserError

_BROKEN_CONNECTION = "Connection (closed|reset) by peer|remote process exit"
"""As gloo and NCCL say it. gloo has no class of its own for this."""


class _Launcher:
    def __init__(self, channel: Connection) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self.imported = threading.Event()

    def send(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)

    def keep_in_touch(self) -> None:
        """Say that this process runs, and end it once the launcher has gone, even by `kill -9`."""
        with contextlib.suppress(ConnectionError):
            while not self._channel.poll(1):  # It sends nothing more, so only its end can be read.
                if self.imported.is_set():  # Loading a library can hold up all threads for minutes.
                    self.send("alive")
        os._exit(1)


def _serve(launcher: _Launcher, work: Any, options: Any, stall_timeout: float) -> Exception | None:
    from embryo_dist.distributed.world import joined

    launcher.imported.set()
    try:
        with joined(stall_timeout, launcher.send) as world:
            for line in work(options, world):
                if world.is_main:
                    launcher.send(line)
            world.barrier()  # No rank leaves while another may still need it.
    except (UserError, OSError) as error:
        return error
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, RuntimeError) and re.search(_BROKEN_CONNECTION, str(error)):
            return PeerLost(
                f"Rank {os.environ['RANK']} lost its connection to another rank, so it stopped: the other "
                "nodes' messages say why."
            )
        return RuntimeError(f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}")
    return None


if __name__ == "__main__":
    channel = Connection(int(sys.argv[1]))
    os.set_inheritable(channel.fileno(), False)
    pickled = channel.recv_bytes()  # Opening it imports torch, which must not delay the watch below.
    launcher = _Launcher(channel)
    watch = threading.Thread(target=launcher.keep_in_touch, daemon=True)
    watch.start()
    with importing.for_good():
        job = pickle.loads(pickled)
    outcome = _serve(launcher, *job)
    sys.stdout.flush()
    launcher.send(outcome)
    watch.join()  # The launcher ends every rank, which spares us tearing down half-broken collectives.
