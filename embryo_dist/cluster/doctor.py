"""`doctor`: whether this node can train, and how to fix it if not. It contacts no server but Slurm's."""

import importlib.metadata
import netrc
import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from embryo_dist.cluster import slurm
from embryo_dist.cluster.rehearsal import make_shards, rehearse, workload
from embryo_dist.config.cluster import DoctorConfig
from embryo_dist.distributed.gpus import count_gpus
from embryo_dist.distributed.launch import Metrics, count_devices, count_ranks, launch, on_main_node
from embryo_dist.distributed.world import World, is_rank
from embryo_dist.errors import UserError
from embryo_dist.terminal import counted, say, waiting
from embryo_dist.threads import cores
from embryo_dist.training.fast.self_check import FALLS_BACK

SHARED_BYTES_A_GPU = 128 * 2**20
SECONDS_FOR_A_COLLECTIVE = 60


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "note", "FAIL"]
    """A note is about something that a plain `train` can do without."""
    detail: str


def doctor(config: DoctorConfig) -> list[Finding]:
    """Print a line for each check. Raises UserError at the end if training would fail."""
    findings = []
    for finding in _examine(config):
        findings.append(finding)
        if on_main_node() or finding.verdict == "FAIL":
            say(f"{finding.verdict:6}{finding.subject:15}{finding.detail}")
    if failed := [finding.subject for finding in findings if finding.verdict == "FAIL"]:
        raise UserError(f"This node cannot train until these are fixed: {', '.join(failed)}.")
    return findings


def _examine(config: DoctorConfig) -> Iterator[Finding]:
    try:
        gpus = count_gpus()
    except UserError as error:
        yield Finding("devices", "FAIL", str(error).rstrip("."))
    else:
        devices = count_devices(config.devices or gpus or 2)
        yield _devices(gpus)
        yield _shared_memory(gpus)
        yield (collective := _collective(devices))
        if collective.verdict == "ok":
            yield from _training(devices, on_gpu=gpus > 0)
    yield _compiler()
    yield _package("DeepSpeed", "deepspeed", "--engine zero1, zero2 and zero3", "deepspeed")
    yield _package("Ray Tune", "ray", "sweep, study and folds in parallel", "tune")
    yield _slurm()
    yield _wandb()


def _devices(gpus: int) -> Finding:
    host = f"{cores()} CPU cores, torch {torch.__version__}"
    if gpus:
        cards = [torch.cuda.get_device_properties(index) for index in range(gpus)]
        kinds = {f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards}
        return Finding("devices", "ok", f"{gpus} × {' or '.join(sorted(kinds))}, {host}")
    if Path("/dev/nvidiactl").exists() and not torch.version.cuda:
        fix = "install a build of torch for the CUDA version that nvidia-smi shows"
        return Finding(
            "devices", "FAIL", f"there are GPUs, but torch {torch.__version__} cannot use them: {fix}"
        )
    return Finding(
        "devices", "note", f"no GPU is visible, so training uses {host}: under Slurm, ask with --gpus"
    )


def _collective(devices: int) -> Finding:
    fix = "name the right network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO tells more"
    try:
        reports = list(launch(_sum_ranks, None, devices, grouped=True))
    except (RuntimeError, UserError) as error:
        return Finding("collective", "FAIL", f"{str(error).strip().splitlines()[-1].rstrip('.')}: {fix}")
    among = "".join(f" over {each['backend']}, world size {each['ranks']}" for each in reports)
    return Finding("collective", "ok", f"all-reduce{among}")


def _sum_ranks(_: None, world: World) -> Iterator[Metrics]:
    values = torch.full((2**20,), world.rank + 1.0, device=world.device)
    dist.all_reduce(values, async_op=True).wait(timedelta(seconds=SECONDS_FOR_A_COLLECTIVE))
    if (values != world.size * (world.size + 1) / 2).any():
        raise UserError("an all-reduce gave the wrong sum")
    yield {"ranks": world.size, "backend": str(dist.get_backend())}


def _training(devices: int, on_gpu: bool) -> Iterator[Finding]:
    """The default job on one device, and then on all."""
    if is_rank():
        yield Finding("training", "note", "it is not tried under torchrun: run `embryo-dist doctor` itself")
        return
    (backbone, size), ranks, single = workload(on_gpu), count_ranks(devices), None
    with tempfile.TemporaryDirectory() as scratch:
        shards = make_shards(Path(scratch), ranks, size)
        for count in sorted({1, ranks}):
            where = counted(count, "GPU" if on_gpu else "CPU rank")
            try:
                with waiting(f"training on {where}"):
                    out = Path(scratch, f"on-{count}")
                    found = rehearse(shards, backbone, out, min(count, devices), all_nodes=count > 1)
            except UserError as error:
                yield Finding("training", "FAIL", f"on {where}: {str(error).rstrip('.')}")
                return
            for check in found.self_checks:
                yield Finding("self-check", "note" if FALLS_BACK in check else "ok", f"on {where}, {check}")
            if speed := found.views_per_second:
                gain = f", {speed / single:.1f} times one" if single else ""
                what = f"{backbone} at {size} px, synthetic images"
                yield Finding("training", "ok", f"{speed:,.0f} views a second on {where}{gain} ({what})")
                single = speed


def _shared_memory(gpus: int) -> Finding:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    detail = f"{free / 2**30:.2f} GiB free in /dev/shm"
    if gpus > 1 and free < gpus * SHARED_BYTES_A_GPU:
        return Finding(
            "shared memory", "FAIL", f"{detail} is too little for NCCL: give the container --shm-size 2g"
        )
    return Finding("shared memory", "ok", detail)


def _compiler() -> Finding:
    """Triton and torch.compile build small Python extensions, so they need Python's headers too."""
    name = os.environ.get("CXX", "g++")
    with tempfile.TemporaryDirectory() as scratch, suppress(OSError):
        source = Path(scratch, "probe.cpp")
        source.write_text("#include <Python.h>\nint probe() { return PY_VERSION_HEX; }\n")
        command = [name, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", source.name]
        if subprocess.run(command, cwd=scratch, capture_output=True).returncode == 0:
            return Finding("compiler", "ok", f"{name} builds a Python extension")
    fix = "training on a GPU is slower until you install g++ and Python's headers (or load their module)"
    return Finding("compiler", "note", f"{name} cannot build a Python extension: {fix}")


def _package(subject: str, name: str, use: str, extra: str) -> Finding:
    try:
        return Finding(subject, "ok", f"{importlib.metadata.version(name)} is installed, for {use}")
    except importlib.metadata.PackageNotFoundError:
        return Finding(subject, "note", f"not installed: for {use}, install embryo-dist's `{extra}` extra")


def _slurm() -> Finding:
    if not shutil.which("sbatch"):
        return Finding("Slurm", "note", "there is no sbatch here: run `submit` on a login node")
    if not slurm.is_configured():
        return Finding("Slurm", "note", "there is no slurm.conf here: name your site's in SLURM_CONF")
    try:
        partitions = slurm.ask("sinfo", "--noheader", "--format=%P", seconds=5).split()
    except UserError as error:
        return Finding(
            "Slurm", "note", f"{str(error).rstrip('.')}: check SLURM_CONF, or ask the site's administrator"
        )
    return Finding("Slurm", "ok", f"partitions {', '.join(partitions)}")


def _wandb() -> Finding:
    finding = _package("W&B", "wandb", "offline logging", "all")
    if finding.verdict != "ok":
        return Finding("W&B", "note", "not installed: `pip install wandb`, or train with --wandb disabled")
    known = "WANDB_API_KEY" in os.environ
    with suppress(OSError, netrc.NetrcParseError):
        known |= any("wandb" in host for host in netrc.netrc(os.environ.get("NETRC")).hosts)
    if known:
        return Finding("W&B", "ok", f"{finding.detail}; there is a key for --wandb online")
    return Finding("W&B", "note", f"{finding.detail}; for --wandb online, run `wandb login`")
