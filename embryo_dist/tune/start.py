"""How a sweep and a study both begin: the nodes meet, mistakes are refused, and the folder is claimed."""

import dataclasses
import importlib.util
import socket
from collections.abc import Callable
from typing import TypeVar

import pandas as pd

from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import ManyRuns
from embryo_dist.distributed.launch import on_leading_node
from embryo_dist.errors import UserError
from embryo_dist.files import locked
from embryo_dist.runs import Run
from embryo_dist.training.plan import Plan, plan
from embryo_dist.tune import nodes
from embryo_dist.tune.private_ray import this_machine
from embryo_dist.tune.trial import divide

Options = TypeVar("Options", bound=ManyRuns)

_HOLDERS = {"a run": "config.yaml", "a sweep": "sweep.json", "a study": "runs.csv", "shards": "manifest.json"}
_RESULTS = ("report.html", "trials.csv", "best.yaml", "tables.csv")


def conduct(
    config: Options,
    check: Callable[[Options], list[Plan]],
    work: Callable[[Options, list[Plan], list[socket.socket]], pd.DataFrame],
) -> pd.DataFrame:
    """The first node does the `work`, once `check` has passed. The others lend it their devices."""
    if not on_leading_node():
        nodes.follow(config.out)
        return pd.DataFrame()
    with nodes.followers() as followers:
        check_extra()
        _check_devices(config)
        plans = check(config)
        with locked(config.out):
            return work(config, plans, followers)


def check_extra() -> None:
    if not all(map(importlib.util.find_spec, ["ray", "optuna"])):
        raise UserError("Sweeps and studies need Ray Tune and Optuna: install embryo-dist's `tune` extra.")


def check_folder(config: ManyRuns, kind: str) -> None:
    """Refuse an --out that holds another `kind` of work, or other files that we would write over."""
    for other, file in _HOLDERS.items():
        if other != kind and (config.out / file).exists():
            raise UserError(f"{config.out} holds {other}: choose another --out.")
    if not (config.out / _HOLDERS[kind]).exists():
        for path in (config.out / name for name in _RESULTS):
            if path.exists():
                raise UserError(f"{path} exists, and {kind} did not make it: choose another --out.")


def check_begun(config: TrainConfig) -> None:
    """Refuse a run that was begun with other options.

    `train` would keep its stored batch, rate and patience, but the runs yet to begin would not share them.
    """
    if Run(config.out).config_file.exists():
        afresh = plan(dataclasses.replace(config, out=config.out / "unused"), ranks=config.devices).config
        plan(dataclasses.replace(afresh, out=config.out), ranks=config.devices)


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
