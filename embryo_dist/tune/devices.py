"""How the devices of a job are shared between runs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from embryo_dist.distributed.gpus import count_gpus
from embryo_dist.errors import UserError
from embryo_dist.threads import cores

CPU_RUNS = 4
"""The most runs at once on a node without GPUs. Each holds a model and its data, and a laptop has to cope."""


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


def this_machine() -> Machine:
    """The part of this node that is ours."""
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or cores()
    return Machine(min(cores(), int(granted)), count_gpus())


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
