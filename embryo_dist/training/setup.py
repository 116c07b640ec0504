"""From a plan to what a rank trains with: its folder, its pixels, its encoder and its `TrainSpec`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist.config.schema import to_yaml
from embryo_dist.data.loader import Loader
from embryo_dist.data.pixels import Resident, open_pixels
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.engine import Weights
from embryo_dist.distributed.world import World
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import features
from embryo_dist.outputs import RUN, claimed
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.tables import write_table
from embryo_dist.terminal import say
from embryo_dist.training.fast.choice import choose
from embryo_dist.training.fast.graph import capturable_stream
from embryo_dist.training.fast.hardware import autocast, uses_bf16
from embryo_dist.training.plan import Plan, check_unchanged
from embryo_dist.training.spec import TrainSpec, Validation
from embryo_dist.training.validation import cannot_steer, validate

SAMPLES_FOR_A_HEAD = 1024


class Network(nn.Module):
    """The encoder, in bf16 where that pays, under a head in full precision."""

    def __init__(self, encoder: Encoder, head: nn.Module, encode: Callable[..., Tensor], bf16: bool) -> None:
        super().__init__()
        self.encoder, self.head, self.encode, self.bf16 = encoder, head, encode, bf16

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.bf16):
            encoded = self.encode(self.encoder, images)
        outputs: Tensor = self.head(encoded.to(images.dtype))
        return outputs


@contextmanager
def setup(job: Plan, world: World) -> Iterator[Encoder]:
    """Claim the run folder, and put the encoder on the device."""
    config = job.config
    with ExitStack() as held:
        if world.is_main:
            held.enter_context(claimed_run(job))
        world.barrier()  # No rank reads a checkpoint before the folder is ours.
        held.enter_context(capturable_stream(world.device))
        held.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True))
        torch.manual_seed(config.seed)
        try:
            _announce(job, world)
            yield job.backbone.build().to(world.device)
        except torch.OutOfMemoryError:
            half = max((config.chunk_size or job.batch_size) // 2, 1)
            raise UserError(
                f"The GPU ran out of memory: try --chunk-size {half} in a new --out, which keeps the whole "
                "batch as negatives, or leave the samples off the GPU with --stream always."
            ) from None


def make_spec(job: Plan, encoder: Encoder, world: World) -> TrainSpec:
    """The spec that trains a copy of `encoder`. Validation runs on `encoder` itself, with the copy's weights.

    So validating needs neither the engine nor its compiled shapes.
    """
    config, rows, bf16 = job.config, job.rows, uses_bf16(job.config, world.device)
    stream = config.stream if config.albumentations is None else "always"  # It augments on the host.
    pixels = open_pixels(job.shards, np.r_[rows, job.task.rows("val")] if job.task else rows, stream, world)
    say(
        f"{config.method} on {job.backbone}: batch size {job.batch_size}, lr {job.lr:g}, "
        f"{world.size} × {world.device.type}, {config.engine}, {'bf16' if bf16 else 'fp32'}, "
        f"{'resident' if isinstance(pixels, Resident) else 'streamed'} data"
    )
    trained = copy.deepcopy(encoder)
    trained.unfreeze(config.unfreeze)
    for name in job.backbone.unused:
        trained.get_parameter(name).requires_grad_(False)

    def some_features() -> Tensor:
        """On one rank, because they depend on their batch, as those in training do."""
        chosen = np.random.default_rng(config.seed).permutation(rows)[:SAMPLES_FOR_A_HEAD]
        return features(copy.deepcopy(trained), pixels.read, chosen, World(world.device), symmetric=False)

    def validate_weights(weights: Weights) -> Validation:
        load_encoder(encoder, weights)
        read = partial(features, encoder, pixels.read, world=world, symmetric=False, bf16=bf16)
        return validate(job.task, read, world)

    targets = job.task.targets if job.task and job.method.supervised else ()
    levels = [target.levels(job.shards.samples.iloc[rows]) for target in targets]
    labels = np.column_stack([each.indices for each in levels]) if levels else None
    method = job.method(config, levels, world.device)
    head = world.broadcast(method.head(encoder.width, some_features) if world.is_main else nn.Identity())
    chunk_size, colour = config.chunk_size or job.batch_size, job.shards.manifest.preprocessing.colour
    sampler = BatchSampler(len(rows), job.batch_size, chunk_size, job.epochs, config.seed, world)
    draw = partial(method.draw, colour=colour)
    loader = Loader(sampler, pixels, rows, labels, method.views, draw, config.albumentations)
    chosen = choose(config, trained, loader)
    return TrainSpec(
        network=Network(trained, head, chosen.encode, bf16),
        sampler=sampler,
        batches=loader,
        transform=chosen.augment,
        views=method.views,
        loss=method.loss,
        lr=lambda step: job.lr * method.lr_factor(step / sampler.steps),
        optimizer=config.optimizer,
        batchnorm=config.batchnorm,
        validate=validate_weights,
        patience=job.patience,
        constants=method.constants,
    )


def load_encoder(encoder: Encoder, weights: Weights) -> None:
    """Copy its part of a `Network`'s weights, one tensor at a time: ZeRO gathers each as it is asked for."""
    for name, tensor in encoder.state_dict(prefix="encoder.").items():
        tensor.copy_(weights[name])


@contextmanager
def claimed_run(job: Plan) -> Iterator[None]:
    """Hold the run's folder, and record the plan in it."""
    run = Run(job.config.out)
    with claimed(RUN, run.folder):
        check_unchanged(job)  # Another job may have had the folder since this one was planned.
        write_text(run.fingerprint_file, job.shards.fingerprint + "\n")  # First: it marks the folder.
        write_table(job.patients, run.patients_file)
        write_text(run.config_file, to_yaml(job.config))
        run.metrics_file.touch()
        yield


def _announce(job: Plan, world: World) -> None:
    config, task = job.config, job.task
    if task:
        when = "" if task.hpi is None else f" at {task.hpi:g} hpi"
        counts = ", ".join(f"{len(task.rows(split))} {split}" for split in SPLITS)
        say(f"task {', '.join(target.name for target in task.targets)}{when}: {counts}")
        for target in task.targets:
            against = ", ".join(target.classes[:-1])
            single = target.positive and len(task.targets) == 1
            say(
                f"positive class: {target.positive} (against {against})"
                if single
                else f"score: {target.meaning}"
            )
        if task.covariates:
            say(f"covariates: {', '.join(map(str, task.covariates))}")
        for covariate in task.covariates:
            if note := covariate.note(task.samples(task.rows("all"))):
                say(note)
        if config.unfreeze != 0 and all(reasons := [cannot_steer(task, each) for each in task.targets]):
            say(f"validation has {reasons[0]}, so the last epoch is kept")
    for note in job.notes:
        say(note)
    if config.unfreeze == 0:
        say(f"{job.backbone}, frozen: {world.size} × {world.device.type}")
