"""This node's GPUs: whether torch can use them, and what NCCL is told before it starts."""

import os
import subprocess
import warnings
from contextlib import suppress

import torch

from embryo_dist.errors import UserError

SHARE_VARIABLE = "EMBRYO_DIST_SHARE_GPUS"
"""For tests: set to 1, it lets several ranks use one GPU."""
FIRST_DRIVERS = {13: 580, 12: 525}
"""The oldest driver that runs each major version of CUDA."""


def count_gpus() -> int:
    """How many GPUs are visible. Refuses ones that torch cannot use, or training would run on the CPU."""
    with warnings.catch_warnings(action="ignore"):
        listed, usable = torch.cuda.device_count(), torch.cuda.is_available()  # NVML's view, and CUDA's.
    allocated = not torch.version.cuda and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    if usable or not (listed or (allocated and _driver())):
        return listed
    raise UserError(_mismatch(_driver()))


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, IndexError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
        return done.stdout.split()[0]
    return None


def _mismatch(driver: str | None) -> str:
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    found = f"There are GPUs, but torch {torch.__version__}, built for {built}, cannot use them"
    if driver is None:
        return f"{found}: install a build of torch for the CUDA version that the driver supports."
    suited = [cuda for cuda, first in FIRST_DRIVERS.items() if int(driver.split(".")[0]) >= first]
    if not suited:
        fix = f"have the driver updated to {max(FIRST_DRIVERS.values())} or later"
    elif torch.version.cuda and int(torch.version.cuda.split(".")[0]) in suited:
        fix = "the two suit each other, so have the node checked (a DGX needs its fabric manager running)"
    else:
        fix = f"install torch's build for CUDA {suited[0]}"
    return f"{found} under driver {driver}: {fix}."


def shares_gpus() -> bool:
    return os.environ.get(SHARE_VARIABLE) == "1"


def nccl_environment(rank: int) -> dict[str, str]:
    """Defaults: a variable that the user has set is left alone."""
    variables = {
        # Registering a graph's buffers fails with expandable segments, and can block inside a capture.
        "NCCL_GRAPH_REGISTER": "0",
        # ZeRO and BatchNorm use two communicators, whose kernels must run in one order on every rank.
        "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
    }
    if not shares_gpus():
        return variables
    if torch.cuda.nccl.version() >= (2, 30):
        return variables | {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    # An older NCCL allows it only to ranks that seem to be on different hosts, and so talk over sockets.
    apart = {"NCCL_HOSTID": f"rank-{rank}", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    return variables | apart | {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
