"""Run trials on Ray Tune, as many at once as the devices hold."""

import os
import secrets
import shutil
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from threading import Event

import torch

from embryo_dist.config.tune import ManyRuns
from embryo_dist.distributed.child import Child
from embryo_dist.distributed.signals import stop_request
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.terminal import counted, say
from embryo_dist.training.fast.hardware import compiles
from embryo_dist.training.plan import Plan
from embryo_dist.tune.devices import Machine, Share, divide
from embryo_dist.tune.nodes import address_for_ray
from embryo_dist.tune.ray_process import SCRATCH, log_file, ray_process
from embryo_dist.tune.trial import Outcome, Pruning, Trial

SECONDS_BETWEEN_NEWS = 30.0


@dataclass(frozen=True)
class Pool:
    """The devices of a job. Whoever has this holds the lock of `options.out`."""

    options: ManyRuns
    plans: list[Plan]
    """Those of `options.samples()`."""
    followers: list[socket.socket]

    @property
    def notes(self) -> list[str]:
        """Who is left out as already seen, and what could not be checked."""
        return list(dict.fromkeys(note for job in self.plans for note in job.notes))


def run_trials(
    pool: Pool, trials: Iterator[Trial | None], count: int, pruning: Pruning | None = None
) -> Generator[Outcome, None, None]:
    """Take one of `count` trials whenever a device is free. None means that the next waits for an outcome.

    Yields how each ended, and now and then that it is still running.
    """
    options, scratch = pool.options, pool.options.out / SCRATCH
    followers = [] if options.ray_address else pool.followers
    ip = address_for_ray(followers[0].getsockname()) if followers else None
    with (
        stop_request() as stop,
        _shared(scratch, followers),
        ray_process(options.out, options.ray_address, ip) as ray,
    ):
        try:
            share = _gather_nodes(ray, options, followers)
            ray.send((asdict(share), _worker_environment(options, share), scratch, pruning))
            runs_a_worker = count / (3 if pruning else 1) / share.at_once
            prepared = (trial and _compiled(trial, pool.plans, share, runs_a_worker) for trial in trials)
            yield from _supervise(ray, prepared, stop, scratch / "stop")
        except (EOFError, ConnectionError):
            if not stop.is_set():
                raise UserError(
                    f"Ray stopped, and {log_file(options.out)} says why: the same command carries on."
                ) from None
    if stop.is_set():
        raise Interrupted("Stopped, and saved: the same command carries on.")


@contextmanager
def _shared(scratch: Path, followers: list[socket.socket]) -> Iterator[None]:
    """Put a new token for Ray where the other nodes find it, and let them go at the end."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    (scratch / "token").touch(mode=0o600)
    (scratch / "token").write_text(secrets.token_hex(32))
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for follower in followers:
            follower.close()


def _gather_nodes(ray: Child, options: ManyRuns, followers: list[socket.socket]) -> Share:
    port = ray.recv().rpartition(":")[2]
    for follower in followers:
        follower.sendall(f"{port}\n".encode())
    ray.send(1 + len(followers))
    machines = [Machine(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in ray.recv()]
    if len(machines) <= len(followers):
        raise UserError("Not every node could join Ray: see the ray-*.log files in --out.")
    share = divide(machines, options.ranks, options.runs_per_device)
    say(f"Ray is up on {counted(len(machines), 'node')}, with room for {counted(share.at_once, 'run')}")
    return share


def _worker_environment(options: ManyRuns, share: Share) -> dict[str, str]:
    """A private Ray starts its workers under another HOME, where no weights are cached."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max(int(share.cpus) // options.ranks, 1)))
    return {"OMP_NUM_THREADS": threads} | ({} if options.ray_address else {"HOME": str(Path.home())})


def _compiled(trial: Trial, plans: list[Plan], share: Share, runs: float) -> Trial:
    """`--compile auto` counts one run's views, but a worker keeps its compiled code for all its `runs`."""
    shapes = {(each.backbone, each.batch_size, each.config.unfreeze, each.config.method) for each in plans}
    views = int(runs * fmean(2 * each.epochs * len(each.rows) for each in plans) / len(shapes))
    if trial.config.devices == 1 and compiles(
        trial.config, torch.device("cuda" if share.gpus else "cpu"), views
    ):
        return replace(trial, config=replace(trial.config, compile="always"))
    return trial


def _supervise(ray: Child, trials: Iterator[Trial | None], stop: Event, stop_file: Path) -> Iterator[Outcome]:
    running, last_news = dict[str, Trial](), time.monotonic()
    while True:
        if stop.is_set():
            stop_file.touch()
        if time.monotonic() > last_news + SECONDS_BETWEEN_NEWS:
            last_news = time.monotonic()
            for each in running.values():
                log = each.log_file.read_text(errors="replace") if each.log_file.exists() else ""
                say(f"{each.title}: {(log or 'starting').splitlines()[-1]}")
                yield Outcome(each, "running")
        match ray.recv() if ray.poll(0.2) else "":
            case "free":  # The answers are those of Tune's `Searcher.suggest`.
                answer = "FINISHED" if stop.is_set() else next(trials, "FINISHED")
                if isinstance(answer, Trial):
                    running[answer.title] = answer
                ray.send({"trial": answer} if isinstance(answer, Trial) else answer)
            case Outcome() as outcome:
                running.pop(outcome.trial.title, None)
                if outcome.status == "interrupted":
                    stop.set()
                elif outcome.status != "failed" or not stop.is_set():  # A casualty of the signal will resume.
                    yield outcome
            case None:
                return
