"""The `shards detector` command: train the detection CNN with the one loop."""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embryo_dist.config.detector import DetectorConfig
from embryo_dist.config.schema import to_yaml
from embryo_dist.config.training import Execution
from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.detector.examples import Example, find_examples
from embryo_dist.detector.model import FORMAT, Detector
from embryo_dist.detector.views import make_pipeline, make_view, painted_out
from embryo_dist.distributed.engine import Weights
from embryo_dist.distributed.launch import Metrics
from embryo_dist.distributed.signals import stop_request
from embryo_dist.distributed.world import World, alone
from embryo_dist.files import write_text
from embryo_dist.models.encoder import as_images
from embryo_dist.outputs import DETECTOR, claimed
from embryo_dist.runs import Run
from embryo_dist.terminal import say
from embryo_dist.training.fast.graph import capturable_stream
from embryo_dist.training.loop import fit
from embryo_dist.training.spec import TrainSpec, Validation

BATCH, STEPS_AN_EPOCH, LR = 32, 100, 4e-3
BOX_WEIGHT = 10
FRAME = 500
"""Errors are stated in pixels of a frame this wide."""


def train_detector(config: DetectorConfig) -> Path:
    """Train a detector on one device, or carry on doing so. Returns what `--detector` takes."""
    run, examples = Run(config.out), find_examples(config)
    record = _record(config, examples)
    with claimed(DETECTOR, run.folder, [config.images], record):
        write_text(run.config_file, record)
        if run.results_file.exists():
            say(f"{run.folder} is already done.")
            return run.folder
        with stop_request() as stop, capturable_stream(device := alone().device):
            for _ in _train(run, examples, config, World(device, stop=stop)):
                pass
        last = run.metrics()[-1]
        metrics = {name.removeprefix("val_"): last[name] for name in last if name.startswith("val_")}
        write_text(run.results_file, json.dumps({"val": metrics}, indent=2) + "\n")
        shutil.rmtree(run.checkpoints)
    say(f"Wrote {run.folder}: give it to `shards build` and `predict` as --detector.")
    return run.folder


def detection_loss(outputs: Tensor, targets: Tensor, _rows: slice) -> Tensor:
    """Both are [n, 4]: presence, then the box, which counts only where there is an embryo."""
    present = targets[:, 0]
    misses = F.smooth_l1_loss(outputs[:, 1:], targets[:, 1:], reduction="none", beta=0.01).sum(1)
    return F.binary_cross_entropy_with_logits(outputs[:, 0], present) + BOX_WEIGHT * (present * misses).mean()


def _record(config: DetectorConfig, examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.pixels.tobytes() + repr((example.embryo, example.box)).encode())
    return f"{to_yaml(config)}# Frames and boxes: SHA-256 {digest.hexdigest()}\n"


def _train(run: Run, examples: list[Example], config: DetectorConfig, world: World) -> Iterator[Metrics]:
    embryos = sorted({example.embryo for example in examples})
    held = set(np.random.default_rng(config.seed).permutation(embryos)[: len(embryos) // 10])
    train, val = ([one for one in examples if (one.embryo in held) == wanted] for wanted in (False, True))
    empty = sum(not example.box for example in train)
    say(f"detector: {len(train)} frames to train on ({empty} of empty wells), {len(val)} held out")

    torch.manual_seed(config.seed)
    sampler = BatchSampler(BATCH * STEPS_AN_EPOCH, BATCH, BATCH, config.epochs, config.seed, world)
    detector = Detector().eval()
    spec = TrainSpec(
        network=Detector(),
        transform=as_images,
        loss=detection_loss,
        sampler=sampler,
        batches=partial(_batches, train, sampler),
        lr=lambda step: LR * (1 + math.cos(math.pi * step / sampler.steps)) / 2,
        validate=partial(_validate, detector, _with_emptied(val)),
    )
    # The host's augmentation sets the pace, so a CUDA graph would gain nothing.
    weights = yield from fit(spec, run, Execution(cuda_graph=False))
    FORMAT.save(run.model_file, weights)


def _tensors(examples: list[Example]) -> tuple[Tensor, Tensor]:
    pixels = np.stack([example.pixels for example in examples])[..., None]
    targets = [(1.0, *map(float, example.box)) if example.box else (0.0,) * 4 for example in examples]
    return torch.from_numpy(pixels), torch.tensor(targets)


def _batches(examples: list[Example], sampler: BatchSampler, steps: range) -> Iterator[Batch]:
    pipeline, device = make_pipeline(), sampler.world.device
    for step in steps:
        rng = np.random.default_rng([sampler.seed, step])
        views = [make_view(examples[at], pipeline, rng) for at in rng.integers(len(examples), size=BATCH)]
        pixels, targets = _tensors(views)
        yield Batch((pixels.to(device),), targets.to(device))


def _with_emptied(examples: list[Example]) -> list[Example]:
    rng = np.random.default_rng(0)
    return examples + [
        replace(example, pixels=painted_out(example.pixels, example.box, rng), box=None)
        for example in examples
        if example.box
    ]


@torch.no_grad()
def _validate(detector: Detector, examples: list[Example], weights: Weights) -> Validation:
    """Metrics to watch, and no score: the learning rate falls to zero, so the last epoch is kept."""
    if not any(example.box for example in examples):
        return Validation(None, {})
    detector.load_state_dict(weights)
    pixels, targets = _tensors(examples)
    outputs = torch.cat([detector(as_images(part)) for part in pixels.split(BATCH)])
    present = targets[:, 0] == 1
    errors = FRAME * (outputs - targets)[present, 1:3].norm(dim=1)
    metrics = {
        "val_median_error": errors.median().item(),
        "val_worst_error": errors.max().item(),
        "val_presence_accuracy": ((outputs[:, 0] >= 0) == present).float().mean().item(),
    }
    return Validation(None, metrics)
