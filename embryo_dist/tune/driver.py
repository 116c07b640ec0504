"""The child process that holds Ray and Tune. It runs the trials that pool.py hands it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from embryo_dist.distributed.child import Channel
from embryo_dist.distributed.signals import STOP
from embryo_dist.tune.trial import Outcome, Pruning
from embryo_dist.tune.worker import Worker

SECONDS_FOR_NODES = 300.0

_parent: Channel
"""Not a field of the searcher and the callback, because Tune pickles those."""


def main(parent: Channel) -> None:
    global _parent
    _parent = parent
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Ray's daemons inherit this. Slurm signals them all.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)
    home, address, node = parent.recv()
    parent.on_hang_up(lambda: _end(home))
    try:
        if address and node:
            _add_node(address, node)
        else:
            _drive(parent, address, node)
    except BaseException:
        traceback.print_exc()
    _end(home)


def _end(home: str) -> None:
    try:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), 5)
        shutil.rmtree(home, ignore_errors=True)
    finally:
        os._exit(0)


def _add_node(address: str, node: dict[str, Any]) -> None:
    # Any free ports: another job's Ray may share the node.
    ports = dict.fromkeys(["min_worker_port", "max_worker_port", "dashboard_agent_listen_port"], 0)
    flags = [f"--{name.strip('_').replace('_', '-')}={value}" for name, value in (node | ports).items()]
    start = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"]
    subprocess.run([*start, *flags])


def _drive(parent: Channel, address: str | None, node: dict[str, Any]) -> None:
    """Send the cluster's address, then its nodes' resources, then each outcome, and None at the end."""
    cluster = ray.init(address or "local", include_dashboard=False, log_to_driver=False, **node)
    parent.send(cluster.address_info["gcs_address"])
    wanted, deadline = parent.recv(), time.monotonic() + SECONDS_FOR_NODES
    while len(ray.nodes()) < wanted and time.monotonic() < deadline:
        time.sleep(0.2)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent decides when to stop.
    parent.send([each["Resources"] for each in ray.nodes() if each["Alive"]])
    # On the main thread, Tune would take SIGUSR1 as its cue to kill trials that are saving.
    ThreadPoolExecutor().submit(_tune, *parent.recv()).result()
    parent.send(None)


class _AskParent(Searcher):
    """The search is in the parent: Tune would save it as a pickle, and restore it without ASHA's scores."""

    def suggest(self, trial_id: str) -> Any:
        _parent.send("free")
        return _parent.recv()

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass


class _TellParent(tune.Callback):
    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        _parent.send(Outcome(trial.config["trial"], trial.last_result.get("status", "pruned")))

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        cause = trial.last_result.get("cause", "Its process died, perhaps for want of memory.")
        _parent.send(Outcome(trial.config["trial"], trial.last_result.get("status", "failed"), cause))


def _tune(share: dict[str, Any], environment: dict[str, str], scratch: Path, pruning: Pruning | None) -> None:
    tune.Tuner(
        tune.with_resources(Worker, {"cpu": share["cpus"], "gpu": share["gpus"]}),
        param_space={"environment": environment, "stop_file": scratch / "stop"},
        tune_config=tune.TuneConfig(
            search_alg=_AskParent(metric="score", mode="max"),
            scheduler=pruning and _asha(pruning),
            num_samples=-1,
            max_concurrent_trials=share["at_once"],
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            callbacks=[_TellParent()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()


def _asha(pruning: Pruning) -> ASHAScheduler:
    """Trials are judged after a tenth of the epochs, and each time that has tripled; a third go on."""
    scheduler = ASHAScheduler(
        time_attr="epoch",
        metric="score",
        mode="max",
        grace_period=max(pruning.epochs // 10, 1),
        max_t=pruning.epochs - 1,
        reduction_factor=3,
        stop_last_trials=False,
    )
    for number, reports in enumerate(pruning.earlier):
        trial = SimpleNamespace(trial_id=number)
        scheduler.on_trial_add(None, trial)
        for report in reports:
            scheduler.on_trial_result(None, trial, report)
    return scheduler
