"""Start the process that holds Ray. Its switches, its noise and its signal handlers stay in there."""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from embryo_dist.distributed.gpus import count_gpus
from embryo_dist.threads import cores
from embryo_dist.tune.trial import Experiment, Machine, Node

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


def this_machine() -> Machine:
    """The part of this node that is ours."""
    cpus = cores()
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or cpus
    return Machine(min(cpus, int(granted)), count_gpus())


@contextmanager
def ray_process(work: Experiment | Node, token: Path, log: Path) -> Iterator[Connection]:
    """Do `work` in a child. When the block ends, so has every process that the child started."""
    node = work.cluster if isinstance(work, Experiment) else work
    # Not under TMPDIR: Ray's sockets lie in here, and the path of a socket has to be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = {name: value for name, value in os.environ.items() if name not in _OF_THE_JOB}
        environment |= _SWITCHES | {"PYTHONPATH": os.pathsep.join(sys.path)}
        restored = {name: os.environ[name] for name in ["OMP_NUM_THREADS"] if name in os.environ}
        if isinstance(node, Node):
            # Ray asks the metadata services of three clouds about itself, unless HOME holds this file.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            restored["HOME"] = str(Path.home())
            environment.pop("RAY_AUTH_TOKEN", None)
            # With this set, every trial would train on the first GPU.
            environment.pop("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", None)
            environment |= {
                "HOME": home,
                "PYTHONUSERBASE": site.getuserbase(),
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": str(token),
                # Despite its name, 0 keeps Ray on loopback, with no look-up of a route to the internet.
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if node.ip else "0",
            }
        ours, theirs = Pipe()
        with log.open("w") as output, theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "embryo_dist.tune.ray_process", str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        with ours, child:
            ours.send((work, home, restored))
            yield ours
    log.unlink()
