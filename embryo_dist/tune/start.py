"""How a sweep and a study both start: the nodes meet, mistakes are refused, and the folder is claimed."""

import importlib.util
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pandas as pd

from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import ManyRuns
from embryo_dist.distributed.launch import on_main_node
from embryo_dist.errors import UserError
from embryo_dist.outputs import Output, claimed
from embryo_dist.runs import Run
from embryo_dist.terminal import say
from embryo_dist.training.plan import Plan, check_unchanged, plan
from embryo_dist.tune import nodes
from embryo_dist.tune.devices import divide, this_machine
from embryo_dist.tune.pool import Pool

Options = TypeVar("Options", bound=ManyRuns)


def run_on_head(
    config: Options,
    output: Output,
    check: Callable[[Options], list[Plan]],
    work: Callable[[Options, Pool], pd.DataFrame],
) -> pd.DataFrame:
    """The first node does the `work`, once `check` has passed. The others lend it their devices."""
    if not on_main_node():
        nodes.follow(config.out)
        return pd.DataFrame()
    with nodes.followers() as followers:
        check_extra()
        _check_devices(config)
        pool = Pool(config, check(config), followers)
        for note in pool.notes:
            say(note)
        with claimed(output, config.out):
            return work(config, pool)


def check_extra() -> None:
    if not all(map(importlib.util.find_spec, ["ray", "optuna"])):
        raise UserError("Several runs at once need Ray Tune and Optuna: install embryo-dist's `tune` extra.")


def keeping_positive(config: TrainConfig, *siblings: Path) -> TrainConfig:
    """`config` with the positive class of the runs in `siblings`: an earlier release chose otherwise."""
    for file in () if config.positive else (file for each in siblings for file in each.glob("*/config.yaml")):
        stored = Run(file.parent).config()
        if not config.task or tuple(map(str.lower, config.tasks)) == stored.tasks:
            return replace(config, positive=stored.positive)
    return config


def check_resumable(config: TrainConfig) -> None:
    """Refuse a run that was started with other options.

    It is planned as a new run: `train` would keep its stored defaults, but new runs would not share them.
    """
    if Run(config.out).config_file.exists():
        job = plan(replace(config, out=config.out / "unused"), ranks=config.devices)
        check_unchanged(replace(job, config=replace(job.config, out=config.out)))


def _check_devices(config: ManyRuns) -> None:
    """Refuse what Ray would wait for for ever."""
    if config.ray_address is None:
        divide([this_machine()], config.ranks, config.runs_per_device)
        return
    host, _, port = config.ray_address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise UserError(
            f"No Ray cluster answers at {config.ray_address}: "
            "give the HOST:PORT that `ray start --head` printed."
        ) from None
