"""Start the child process that holds Ray (driver.py). Its switches, noise and signal handlers stay in it."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embryo_dist.distributed.child import Child
from embryo_dist.tune.devices import this_machine

OBJECT_STORE_BYTES = 100 * 2**20  # Only options and scores pass through it.
SCRATCH = ".ray"
"""The folder under --out through which all nodes share Ray's token and the request to stop."""

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # The report that ends a trial has no score.
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # Run folders are the checkpoints.
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill trials for other users' memory on a shared node.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "PYTHONUNBUFFERED": "1",
}
_OF_THE_JOB = ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")  # A trial stays on one node.


def log_file(out: Path) -> Path:
    return out / f"ray-{os.environ.get('NODE_RANK', 0)}.log"


@contextmanager
def ray_process(out: Path, address: str | None, ip: str | None) -> Iterator[Child]:
    """When the block ends, so has every process that the child started.

    `address` is that of a running cluster, and `ip` is where the job's other nodes reach this one. With
    both, the child adds this node to that cluster. With no `address`, it starts a cluster.
    """
    # Not under TMPDIR: Ray's sockets lie in here, and the path of a socket has to be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_JOB}
        node = {}
        if ip or not address:
            # Ray asks the metadata services of three clouds about itself, unless HOME holds this file.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            environment.pop("RAY_AUTH_TOKEN", None)
            # With this set, every trial would train on the first GPU.
            environment.pop("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", None)
            environment |= {
                "HOME": home,
                "PYTHONUSERBASE": site.getuserbase(),
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": str(out / SCRATCH / "token"),
                # Despite its name, 0 keeps Ray on loopback, with no look-up of a route to the internet.
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if ip else "0",
            }
            machine = this_machine()
            node = {
                "num_cpus": machine.cpus,
                "num_gpus": machine.gpus,
                "object_store_memory": OBJECT_STORE_BYTES,
                "_temp_dir": home,
                "_node_ip_address": ip,
            }
        with log_file(out).open("w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            child = Child("embryo_dist.tune.driver", environment | _SWITCHES, **options)
        try:
            child.send((home, address, node))
            yield child
        finally:
            child.end(seconds=60)
    log_file(out).unlink()
