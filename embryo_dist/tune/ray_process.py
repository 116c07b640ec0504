"""The process that holds Ray and Tune. It runs what its parent hands it, and ends with its parent."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import psutil
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from embryo_dist.errors import UserError
from embryo_dist.tune.trial import Experiment, Machine, Node, Outcome, Pruning, Share, divide
from embryo_dist.tune.worker import Worker

OBJECT_STORE_BYTES = 100 * 2**20  # Only options and scores pass through it.
SECONDS_FOR_NODES = 300.0


class _Parent(Searcher):
    """The search itself lives in the parent, where it is saved without pickle."""

    def __init__(self, channel: Connection) -> None:
        super().__init__(metric="score", mode="max")
        self._channel = channel

    def suggest(self, trial_id: str) -> Any:
        self._channel.send("free")
        answer = self._channel.recv()
        return (
            {"wait": None, "end": Searcher.FINISHED}[answer] if isinstance(answer, str) else {"trial": answer}
        )

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass


class _Outcomes(tune.Callback):
    def __init__(self, channel: Connection) -> None:
        self._channel = channel

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        self._channel.send(Outcome(trial.config["trial"], trial.last_result.get("status", "pruned")))

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        last = {
            "status": "failed",
            "cause": "Its process died, perhaps for want of memory.",
        } | trial.last_result
        self._channel.send(Outcome(trial.config["trial"], last["status"], last["cause"]))


def _connect(experiment: Experiment, channel: Connection, home: str) -> Share:
    if isinstance(node := experiment.cluster, Node):
        address = ray.init(
            "local",
            num_cpus=node.machine.cpus,
            num_gpus=node.machine.gpus,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=home,
            _node_ip_address=node.ip,
        ).address_info["gcs_address"]
        channel.send(int(address.rpartition(":")[2]))
    else:
        ray.init(node, log_to_driver=False)
    deadline = time.monotonic() + SECONDS_FOR_NODES
    while len(alive := [each["Resources"] for each in ray.nodes() if each["Alive"]]) < experiment.nodes:
        if time.monotonic() > deadline:
            raise UserError("Not every node could join Ray: see the ray-*.log files in --out.")
        time.sleep(0.2)
    machines = [Machine(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in alive]
    return divide(machines, experiment.ranks, experiment.runs_per_device)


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


def _tune(experiment: Experiment, share: Share, channel: Connection, environment: dict[str, str]) -> None:
    threads = {"OMP_NUM_THREADS": str(max(int(share.cpus) // experiment.ranks, 1))}
    tune.Tuner(
        tune.with_resources(Worker, {"cpu": share.cpus, "gpu": share.gpus}),
        param_space={"environment": threads | environment, "stop_file": experiment.scratch / "stop"},
        tune_config=tune.TuneConfig(
            search_alg=_Parent(channel),
            scheduler=experiment.pruning and _asha(experiment.pruning),
            num_samples=-1,
            max_concurrent_trials=share.at_once,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(experiment.scratch),
            callbacks=[_Outcomes(channel)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()


def _lead(experiment: Experiment, channel: Connection, home: str, environment: dict[str, str]) -> None:
    try:
        share = _connect(experiment, channel, home)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent decides when to stop.
        channel.send(share)
        # On the main thread, Tune would take SIGUSR1 as its cue to kill trials that are saving.
        ThreadPoolExecutor().submit(_tune, experiment, share, channel, environment).result()
        channel.send(None)
    except UserError as error:
        channel.send(error)


def _follow(node: Node, home: str) -> None:
    options = {
        "address": node.join,
        "node-ip-address": node.ip,
        "num-cpus": node.machine.cpus,
        "num-gpus": node.machine.gpus,
        "object-store-memory": OBJECT_STORE_BYTES,
        "temp-dir": home,
        # Any free ports: another job's Ray may share the node.
        "min-worker-port": 0,
        "max-worker-port": 0,
        "dashboard-agent-listen-port": 0,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", *flags])


def _end(home: str) -> None:
    started = psutil.Process().children(recursive=True)
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), 5)
    shutil.rmtree(home, ignore_errors=True)
    os._exit(0)


def _end_with_parent(home: str) -> None:
    os.read(0, 1)  # Nothing is ever written: this returns when the parent lets go, even by `kill -9`.
    _end(home)


def main(channel: Connection) -> None:
    os.set_inheritable(channel.fileno(), False)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Ray's daemons inherit this. Slurm signals them all.
    work, home, environment = channel.recv()
    watch = threading.Thread(target=_end_with_parent, args=[home])
    watch.start()
    try:
        if isinstance(work, Node):
            _follow(work, home)
        else:
            _lead(work, channel, home, environment)
    except BaseException:
        traceback.print_exc()
    channel.close()
    watch.join()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
