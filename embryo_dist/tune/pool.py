"""Run trials on Ray Tune, as many at once as the devices hold."""

import dataclasses
import secrets
import shutil
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from statistics import fmean
from threading import Event

import torch

from embryo_dist.config.tune import ManyRuns
from embryo_dist.distributed.signals import stop_request
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.terminal import counted, say
from embryo_dist.training.fast.hardware import compiles
from embryo_dist.training.plan import Plan
from embryo_dist.tune.nodes import address_for_ray, token_file
from embryo_dist.tune.private_ray import ray_process, this_machine
from embryo_dist.tune.trial import Experiment, Node, Outcome, Pruning, Share, Trial

SECONDS_BETWEEN_NEWS = 30.0


def views_a_compilation(samples: Sequence[Plan], runs: float) -> float:
    """How many views of so many `runs`, like these `samples`, could go through the same compiled code."""
    shapes = {(each.backbone, each.batch_size, each.config.unfreeze, each.config.method) for each in samples}
    return runs * fmean(2 * each.epochs * len(each.rows) for each in samples) / len(shapes)


def run_trials(
    options: ManyRuns,
    followers: list[socket.socket],
    trials: Iterator[Trial | None],
    views: float,
    pruning: Pruning | None = None,
) -> Generator[Outcome, None, None]:
    """Take from `trials` whenever a device is free; None means that the next one waits for an outcome.

    `views` is what `views_a_compilation` gives. The caller holds the lock of `options.out`.
    """
    token, log = token_file(options.out), options.out / "ray-0.log"
    scratch = token.parent
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    followers = [] if options.ray_address else followers
    head = Node(this_machine(), ip=address_for_ray(followers[0].getsockname()) if followers else None)
    experiment = Experiment(
        options.ray_address or head,
        1 + len(followers),
        options.ranks,
        options.runs_per_device,
        pruning,
        scratch,
    )
    try:
        with stop_request() as stop, ray_process(experiment, token, log) as ray:
            try:
                yield from _converse(ray, experiment, followers, trials, views, stop)
            except (EOFError, ConnectionError):
                if not stop.is_set():
                    raise UserError(
                        f"Ray stopped, and {log} says why: the same command carries on."
                    ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for follower in followers:
            follower.close()
    if stop.is_set():
        raise Interrupted("Stopped, and saved: the same command carries on.")


def _converse(
    ray: Connection,
    experiment: Experiment,
    followers: list[socket.socket],
    trials: Iterator[Trial | None],
    views: float,
    stop: Event,
) -> Iterator[Outcome]:
    device, views_a_worker = torch.device("cpu"), 0
    running, last_news = dict[str, Trial](), time.monotonic()
    while True:
        if stop.is_set():
            (experiment.scratch / "stop").touch()
        if time.monotonic() > last_news + SECONDS_BETWEEN_NEWS:
            last_news = time.monotonic()
            for trial in running.values():
                say(f"{trial.title}: {_news(trial)}")
        if not ray.poll(0.2):
            continue
        match ray.recv():
            case int(port):
                for follower in followers:
                    follower.sendall(f"{port}\n".encode())
            case Share(gpus=gpus, at_once=at_once):
                device, views_a_worker = torch.device("cuda" if gpus else "cpu"), int(views / at_once)
                nodes = counted(experiment.nodes, "node")
                say(f"Ray is up on {nodes}, with room for {counted(at_once, 'run')}")
            case "free":
                answer = "end" if stop.is_set() else next(trials, "end") or "wait"
                if isinstance(answer, Trial):
                    answer = running[answer.title] = _compiled(answer, device, views_a_worker)
                ray.send(answer)
            case Outcome() as outcome:
                running.pop(outcome.trial.title, None)
                if outcome.status == "interrupted":
                    stop.set()
                elif outcome.status != "failed" or not stop.is_set():  # A casualty of the signal will resume.
                    yield outcome
            case UserError() as error:
                raise error
            case None:
                return


def _news(trial: Trial) -> str:
    lines = trial.log_file.read_text(errors="replace").splitlines() if trial.log_file.exists() else []
    return lines[-1] if lines else "starting"


def _compiled(trial: Trial, device: torch.device, views: int) -> Trial:
    """`--compile auto` counts one run's views, but a worker keeps its compiled code for the next run."""
    if trial.config.devices != 1 or not compiles(trial.config, device, views):
        return trial
    return dataclasses.replace(trial, config=dataclasses.replace(trial.config, compile="always"))
