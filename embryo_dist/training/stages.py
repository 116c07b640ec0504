"""What each rank does: train the encoder, then fit the readout on its frozen features."""

import json
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from embryo_dist.distributed.launch import Metrics
from embryo_dist.distributed.world import World
from embryo_dist.files import write_text
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.feature_cache import cached_features
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.tables import write_table
from embryo_dist.training.finalize import finalize, finish
from embryo_dist.training.loop import fit
from embryo_dist.training.plan import Plan
from embryo_dist.training.setup import claimed_run, load_encoder, make_spec, setup
from embryo_dist.training.validation import validate


def first_stage(job: Plan, world: World) -> Iterator[Metrics]:
    """Train the encoder alone, as a sweep's trial does. The test split is never opened."""
    with setup(job, world) as encoder:
        yield from _train_encoder(job, encoder, world)


def both_stages(job: Plan, world: World) -> Iterator[Metrics]:
    with setup(job, world) as encoder:
        yield from _train_encoder(job, encoder, world)
        finalize(job, encoder, world)


def second_stage(job: Plan, encoder: Encoder, features: Callable[[Indices], Tensor], world: World) -> None:
    """On the main rank, the whole of a run whose frozen encoder has already given its `features`."""
    assert job.task
    with claimed_run(job):
        finish(job, encoder, {split: features(job.task.rows(split)) for split in SPLITS}, world)


def _train_encoder(job: Plan, encoder: Encoder, world: World) -> Iterator[Metrics]:
    """Leaves the weights of the best epoch in `encoder`."""
    run = Run(job.config.out)
    if job.config.unfreeze != 0:
        load_encoder(encoder, (yield from fit(make_spec(job, encoder, world), run, job.config)))
        return
    found = validate(
        job.task, partial(cached_features, encoder, job.shards, world=world, symmetric=False), world
    )
    metrics = {"step": 0, "epoch": 0, **found.metrics, "kept": True, "views_per_second": 0.0}
    if world.is_main:
        if found.predictions is not None:
            write_table(found.predictions, run.validation_file)
        write_text(run.metrics_file, json.dumps(metrics) + "\n")
    yield metrics
