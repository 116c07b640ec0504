"""Choose what runs the encoder: the fused kernels, the compiled encoder or timm's modules.

It is the first that suits the job and passes the self-check. All ranks act on one remembered verdict.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import timm
import torch
import torch.distributed as dist
from torch import Tensor

from embryo_dist.config.training import TrainConfig
from embryo_dist.data.loader import Loader
from embryo_dist.distributed.batchnorm import BatchCounts, make_global
from embryo_dist.errors import FastPathFailed, UserError, first_error, in_a_line
from embryo_dist.files import cache_folder, write_text
from embryo_dist.models.encoder import Encoder
from embryo_dist.terminal import say
from embryo_dist.training.fast import hardware
from embryo_dist.training.fast.self_check import FALLS_BACK, SELF_CHECK, fused_blocks, whole_encoder
from embryo_dist.training.step import take_chunk

FUSED, COMPILED = "the fused encoder", "the compiled encoder"
SWITCHES = {FUSED: ("fused", False), COMPILED: ("compile", "never")}
PIXEL_TOLERANCE = 0.5 / 255

Augment = Callable[..., Tensor]


@dataclass(frozen=True)
class Implementation:
    name: str
    encode: Callable[[Encoder, Tensor], Tensor]
    augment: Augment


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str


def choose(config: TrainConfig, encoder: Encoder, loader: Loader) -> Implementation:
    world = loader.sampler.world
    for candidate in _candidates(config, encoder, loader):
        file = _verdict_file(candidate, config, encoder, loader)
        if verdict := world.broadcast(_recall(file)):
            source = "as remembered" if verdict.passed else f"as remembered in {file}"
        else:
            wait = "some seconds" if candidate.name == FUSED else "about a minute"
            say(f"building and checking {candidate.name}, which takes {wait} the first time")
            verdict, source = _check(candidate, config, encoder, loader), "on a real batch"
            if world.is_main:
                with suppress(OSError, UserError):  # A home that cannot be written costs only the check.
                    write_text(file, json.dumps(asdict(verdict)))
        if verdict.passed:
            say(f"{SELF_CHECK} {candidate.name} passed {source} ({verdict.detail})")
            return candidate
        say(f"{SELF_CHECK} {candidate.name} failed {source} ({verdict.detail}), {FALLS_BACK}")
    return Implementation("timm's modules", Encoder.forward, loader.transform)


def _candidates(config: TrainConfig, encoder: Encoder, loader: Loader) -> Iterator[Implementation]:
    """Nodes may differ, in their compilers for one: what any rank cannot run, none tries."""
    sampler, world = loader.sampler, loader.sampler.world
    views = sampler.steps * sampler.batch_size * loader.views // world.size
    if all(world.all_gather(hardware.fuses(config, world.device, encoder))):
        from embryo_dist.models.fused import resnet

        yield Implementation(FUSED, resnet.encode, loader.transform)
    if all(world.all_gather(hardware.compiles(config, world.device, views))):
        # Not the head, which sweeps vary.
        yield Implementation(
            COMPILED, hardware.compiled(Encoder.forward), hardware.compiled(loader.transform)
        )


def _check(candidate: Implementation, config: TrainConfig, encoder: Encoder, loader: Loader) -> Verdict:
    world, encoder, counts = loader.sampler.world, copy.deepcopy(encoder), BatchCounts()
    if config.batchnorm == "global" and dist.is_initialized():
        make_global(encoder, counts)
    chunk = take_chunk(next(loader(range(1))), loader.sampler.chunks[0], loader.views, counts)
    try:
        images, bf16 = candidate.augment(*chunk), hardware.uses_bf16(config, world.device)
        same_views = bool((images - loader.transform(*chunk)).abs().max() <= PIXEL_TOLERANCE)
        # No rank stops at its first fault: the others would wait for it in their collectives.
        blocks = [*fused_blocks(encoder, images, counts.here)] if candidate.name == FUSED else []
        blocks += whole_encoder(encoder, candidate.encode, images, counts.here, bf16)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        message = f"Running {candidate.name} failed on rank {world.rank} ({in_a_line(first_error(error))})"
        raise FastPathFailed(message, *SWITCHES[candidate.name]) from error
    faults = (block.fault for block in blocks if block.fault)
    own = next(faults, None) if same_views else "the augmented views differ"
    found = world.all_gather((own, max(block.ratio for block in blocks)))
    torch.cuda.empty_cache()
    for rank, (fault, _) in enumerate(found):
        if fault:
            return Verdict(False, f"on rank {rank}, {fault}")
    worst = max(ratio for _, ratio in found)
    return Verdict(True, f"its worst block has {worst:.2f} times plain bf16's error")


def _verdict_file(candidate: Implementation, config: TrainConfig, encoder: Encoder, loader: Loader) -> Path:
    """Named after all that a verdict depends on, on every rank."""
    sampler, device = loader.sampler, loader.sampler.world.device
    versions, gpu = [torch.__version__, torch.version.cuda, timm.__version__, _source_digest()], None
    if device.type == "cuda":
        gpu = torch.cuda.get_device_name(device), torch.backends.cudnn.version(), torch.cuda.nccl.version()
        versions.append(import_module("triton").__version__ if find_spec("triton") else None)
    shapes = encoder.size, len(encoder.mean), loader.views, sampler.chunks[0]
    recipe = (
        encoder.backbone,
        encoder.architecture,
        config.method,
        config.unfreeze,
        config.batchnorm,
        config.albumentations is None,
    )
    bf16 = hardware.uses_bf16(config, device)
    subject = candidate.name, versions, gpu, dist.is_initialized(), shapes, recipe, bf16
    digest = hashlib.sha256(repr(sampler.world.all_gather(subject)).encode()).hexdigest()
    return cache_folder("self-check") / f"{digest[:24]}.json"


def _source_digest() -> str:
    """Our own version, in a form that also changes when someone edits a kernel."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _recall(file: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(file.read_text()))
    except (OSError, ValueError):
        return None
