"""SupCon, SimCLR and cross-entropy, each as a lesson for the loop."""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist.data.augment import augment, draw_paya, draw_simclr
from embryo_dist.data.loader import Loader
from embryo_dist.data.pixels import Store
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.world import World
from embryo_dist.methods import losses
from embryo_dist.models import heads
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.features import features
from embryo_dist.training.fast import choice as fast_path
from embryo_dist.training.fast.hardware import autocast
from embryo_dist.training.lesson import Lesson
from embryo_dist.training.plan import Plan
from embryo_dist.training.step import Objective
from embryo_dist.training.validation import Probe

SAMPLES_FOR_CENTRES = 1024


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


def make_lesson(plan: Plan, probe: Probe) -> Lesson:
    """A lesson for a copy of the probe's encoder, on the probe's store."""
    config, rows, encoder, store, world = plan.config, plan.rows, probe.encoder, probe.store, probe.world
    schedule = BatchSampler(
        len(rows), plan.batch_size, config.chunk_size or plan.batch_size, plan.epochs, config.seed, world
    )
    labels = plan.task.labels(rows) if plan.task and config.method != "simclr" else None
    student = copy.deepcopy(encoder)
    student.unfreeze(config.unfreeze)
    for name in plan.backbone.unused:
        student.get_parameter(name).requires_grad_(False)

    head: nn.Module
    if labels is not None and config.method == "ce":
        counts = torch.from_numpy(np.bincount(labels)).to(world.device)
        views, head = 1, nn.Linear(encoder.width, len(counts))
        loss = partial(losses.cross_entropy, class_weights=len(labels) / len(counts) / counts)
        facts = {"chance_loss": math.log(len(counts))}
    else:
        views, head = 2, _projection(plan, student, store, world)
        classes = plan.batch_size if labels is None else int(labels.max()) + 1
        loss = partial(losses.supcon, temperature=config.temperature, classes=classes)
        # The views of other classes that an anchor meets, on average.
        alike = 0.0 if labels is None else float(np.square(np.bincount(labels) / len(labels)).sum())
        negatives = views * (plan.batch_size - 1) * (1 - alike)
        facts = {"chance_loss": math.log(views * plan.batch_size - 1), "negatives": round(negatives)}

    def lr(step: int) -> float:
        return plan.lr * ((1 + math.cos(math.pi * step / schedule.steps)) / 2 if config.method == "ce" else 1)

    colour = plan.shards.manifest.preprocessing.colour
    draw = partial(draw_simclr, colour=colour) if config.method == "simclr" else draw_paya
    batches = Loader(schedule, store, rows, labels, views, draw, config.albumentations)
    chosen = fast_path.choose(
        config, student, batches, augment if config.albumentations is None else _made_on_the_host
    )
    return Lesson(
        network=Network(student, head, chosen.encode, probe.bf16),
        objective=Objective(views, chosen.augment, loss),
        schedule=schedule,
        batches=batches,
        lr=lr,
        optimizer=config.optimizer,
        batchnorm=config.batchnorm,
        validate=probe,
        patience=plan.patience,
        facts=facts,
    )


def _projection(plan: Plan, student: Encoder, store: Store, world: World) -> nn.Module:
    if plan.config.head == "mlp":
        return heads.mlp(student.width)
    if plan.config.head == "rff":
        return heads.RandomFourier(student.width)
    centres = torch.empty(0)
    if world.is_main:  # Alone, because these features depend on their batch, as those in training do.
        rows = np.random.default_rng(plan.config.seed).permutation(plan.rows)[:SAMPLES_FOR_CENTRES]
        found = features(copy.deepcopy(student), store.read, rows, World(world.device), symmetric=False)
        centres = heads.k_means(found, plan.config.seed)
    return heads.Clustering(world.broadcast(centres))


def _made_on_the_host(views: Tensor, _draws: Tensor) -> Tensor:
    return as_images(views.flatten(0, 1))
