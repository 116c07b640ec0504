"""The choices that depend on the device: precision, and whether to capture, fuse or compile."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

from embryo_dist.config.training import Execution, TrainConfig
from embryo_dist.models import fused
from embryo_dist.models.encoder import Encoder

Function = TypeVar("Function", bound=Callable[..., Any])

VIEWS_THAT_REPAY_COMPILING = 700_000
"""On one GPU. Compiling a ResNet-50 takes about a minute, and saves about 80 µs a view."""


def uses_bf16(config: TrainConfig, device: torch.device) -> bool:
    return _has_bf16(device) if config.precision == "auto" else config.precision == "bf16"


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    # A cache of cast weights would outlive the capture of a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def captures(execution: Execution, device: torch.device) -> bool:
    return execution.cuda_graph and execution.engine == "ddp" and device.type == "cuda"


def fuses(config: TrainConfig, device: torch.device, encoder: Encoder) -> bool:
    """Whether to try our own kernels, which Triton builds in seconds."""
    suited = config.engine == "ddp" and config.precision != "fp32" and fused.fits(encoder)
    return config.fused is not False and suited and _runs_triton(device) and _has_bf16(device)


def _runs_triton(device: torch.device) -> bool:
    """Triton builds its launchers with a C compiler and Python's headers, which many nodes lack."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return device.type == "cuda" and headers and bool(compiler and find_spec("triton"))


def compiles(config: TrainConfig, device: torch.device, views: int) -> bool:
    """`views` is how many this rank is to train on."""
    if config.compile != "auto":
        return config.compile == "always"
    return config.engine == "ddp" and _runs_triton(device) and views >= VIEWS_THAT_REPAY_COMPILING


@cache
def compiled(function: Function) -> Function:
    """A process compiles each function once for each shape, whichever of its trials asks first."""
    torch._dynamo.config.optimize_ddp = False  # It would cut the encoder into pieces.
    torch._dynamo.config.recompile_limit = 64  # A sweep brings many shapes and depths of unfreezing.
    return torch.compile(function, dynamic=False)  # type: ignore[return-value]
