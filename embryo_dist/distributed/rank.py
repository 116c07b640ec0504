"""The process that `launch` starts for each rank."""

import os
import re
import sys
import threading
import time
import traceback
from typing import Any

from embryo_dist import importing
from embryo_dist.distributed.child import Channel
from embryo_dist.errors import PeerLost, UserError

_BROKEN_CONNECTION = "Connection (closed|reset) by peer|remote process exit"
"""As gloo and NCCL say it. gloo has no class of its own for this."""


def main(launcher: Channel) -> None:
    watch = launcher.on_hang_up(lambda: os._exit(1))
    with importing.for_good():
        job = launcher.recv()  # Unpickling it imports torch.
    outcome = _run(launcher, *job)
    sys.stdout.flush()
    launcher.send(outcome)
    watch.join()  # The launcher ends every rank, which spares us tearing down half-broken collectives.


def _run(launcher: Channel, work: Any, options: Any, stall_timeout: float) -> Exception | None:
    from embryo_dist.distributed.world import joined

    # Not sooner: loading a library can hold up all threads for minutes.
    threading.Thread(target=_heartbeat, args=[launcher], daemon=True).start()
    try:
        with joined(stall_timeout, launcher.send) as world:
            for metrics in work(options, world):
                if world.is_main:
                    launcher.send(metrics)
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


def _heartbeat(launcher: Channel) -> None:
    while True:
        time.sleep(1)
        launcher.send("alive")
