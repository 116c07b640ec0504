"""The process that `launch` starts for each rank."""

import contextlib
import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from embryo_dist import importing
from embryo_dist.errors import UserError


def _serve(launcher: Connection, job: tuple[Any, Any]) -> Exception | None:
    from embryo_dist.distributed.world import joined

    work, options = job
    try:
        with joined() as world:
            for line in work(options, world):
                if world.leads:
                    launcher.send(line)
            world.barrier()  # No rank leaves while another may still need it.
    except (UserError, OSError) as error:
        return error
    except (Exception, KeyboardInterrupt):
        return RuntimeError(f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}")
    return None


def _end_with(launcher: Connection) -> None:
    """The launcher sends nothing more, so this returns only when it has gone, even by `kill -9`."""
    with contextlib.suppress(EOFError, ConnectionError):
        launcher.recv()
    os._exit(1)


if __name__ == "__main__":
    channel = Connection(int(sys.argv[1]))
    os.set_inheritable(channel.fileno(), False)
    pickled = channel.recv_bytes()  # Opening it imports torch, which must not delay the watch below.
    watch = threading.Thread(target=_end_with, args=[channel], daemon=True)
    watch.start()
    with importing.for_good():
        job = pickle.loads(pickled)
    outcome = _serve(channel, job)
    sys.stdout.flush()
    channel.send(outcome)
    watch.join()  # The launcher ends every rank, which spares us tearing down half-broken collectives.
