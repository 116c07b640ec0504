"""What a sweep or study and its Ray processes say to each other. Importing it loads neither torch nor Ray."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError

CPU_RUNS = 4
"""The most runs at once on a node without GPUs. Each holds a model and its data, and a laptop has to cope."""


@dataclass(frozen=True)
class Trial:
    title: str
    config: TrainConfig
    finish: bool = False
    """Go on from the encoder to the classifier, the test split and the report."""

    @property
    def log_file(self) -> Path:
        return self.config.out / "log.txt"


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    status: Literal["finished", "pruned", "failed", "interrupted"]
    cause: str = ""


@dataclass(frozen=True)
class Pruning:
    epochs: int
    earlier: list[list[dict[str, Any]]]
    """What each trial that has already ended reported, so that ASHA carries on where it was."""


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Share:
    """What each run gets, and how many then fit at once."""

    cpus: float
    gpus: float
    at_once: int


@dataclass(frozen=True)
class Node:
    """How to start Ray here."""

    machine: Machine
    ip: str | None = None
    """The address at which other nodes reach this one, if there are any."""
    join: str | None = None
    """The head of a cluster to add this node to."""


@dataclass(frozen=True)
class Experiment:
    cluster: Node | str
    """A head to start, or the address of one that is running."""
    nodes: int
    ranks: int
    runs_per_device: int
    pruning: Pruning | None
    scratch: Path
    """A folder that all nodes see."""


def divide(machines: Sequence[Machine], ranks: int, runs_per_device: int) -> Share:
    """Share the machines between runs of so many `ranks`, or refuse if none can hold one."""
    on_gpu = any(machine.gpus for machine in machines)
    devices = [machine.gpus if on_gpu else min(machine.cpus, max(CPU_RUNS, ranks)) for machine in machines]
    if max(devices) < ranks:
        raise UserError(
            f"--devices {ranks} needs {ranks} {'GPUs' if on_gpu else 'CPU cores'} on one node, and "
            f"the most that a node here has is {max(devices)}: lower --devices, or ask for more."
        )
    part = ranks / runs_per_device
    cpus = min(
        part * machine.cpus / count
        for machine, count in zip(machines, devices, strict=True)
        if count >= ranks
    )
    at_once = sum(count // ranks * runs_per_device for count in devices)
    return Share(_rounded_down(cpus), _rounded_down(part) if on_gpu else 0, at_once)


def _rounded_down(amount: float) -> float:
    """Ray takes whole devices, or ten-thousandths of one."""
    return math.floor(amount) or math.floor(amount * 10_000) / 10_000
