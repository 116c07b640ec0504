"""What each rank does: train the encoder, then the classifier on its frozen features."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from embryo_dist.config.schema import to_yaml
from embryo_dist.data.pixels import Resident, Store, open_store
from embryo_dist.distributed.launch import Metrics
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.evaluation.calibration import enough_to_fit
from embryo_dist.evaluation.seen import with_hashes
from embryo_dist.files import write_text
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import features
from embryo_dist.models.saved import Model, save_model
from embryo_dist.outputs import RUN, claimed
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.tables import write_table
from embryo_dist.terminal import say
from embryo_dist.training.classifier import fit_classifier
from embryo_dist.training.fast.graph import capturable_stream
from embryo_dist.training.fast.hardware import uses_bf16
from embryo_dist.training.loop import fit
from embryo_dist.training.plan import Plan, check_unchanged
from embryo_dist.training.validation import Probe, encoder_weights
from embryo_dist.training.wiring import make_lesson


def first_stage(job: Plan, world: World) -> Iterator[Metrics]:
    """Train the encoder alone, as a sweep's trial does. The test split is never opened."""
    with begun(job, world) as probe:
        yield from _first_stage(job, probe)


def both_stages(job: Plan, world: World) -> Iterator[Metrics]:
    with begun(job, world) as probe:
        yield from _first_stage(job, probe)
        _train_classifier(job, probe.encoder, probe.store, world)
        if world.is_main:
            shutil.rmtree(Run(job.config.out).checkpoints, ignore_errors=True)


@contextmanager
def begun(job: Plan, world: World) -> Iterator[Probe]:
    """Claim the run folder, and put the encoder and the data on the device."""
    config = job.config
    with ExitStack() as held:
        if world.is_main:
            held.enter_context(claimed(RUN, config.out))
            check_unchanged(job)  # Another job may have had the folder since this one was planned.
            _record(job)
        world.barrier()  # No rank reads a checkpoint before the folder is ours.

        held.enter_context(capturable_stream(world.device))
        held.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True))
        torch.manual_seed(config.seed)
        try:
            rows = np.r_[job.rows, job.task.rows("val")] if job.task else job.rows
            on_host = config.albumentations is not None  # That is where it augments.
            store = open_store(job.shards, rows, "always" if on_host else config.stream, world)
            bf16 = uses_bf16(config, world.device)
            _announce(job, store, bf16, world)
            yield Probe(job.backbone.build().to(world.device), job, store, world, bf16)
        except torch.OutOfMemoryError:
            half = max((config.chunk_size or job.batch_size) // 2, 1)
            raise UserError(
                f"The GPU ran out of memory: try --chunk-size {half} in a new --out, which keeps the whole "
                "batch as negatives, or leave the samples off the GPU with --stream always."
            ) from None


def _record(job: Plan) -> None:
    run = Run(job.config.out)
    write_text(run.fingerprint_file, job.shards.fingerprint + "\n")  # First: it marks the folder as a run.
    write_table(job.patients, run.patients_file)
    write_text(run.config_file, to_yaml(job.config))
    run.metrics_file.touch()


def _record_images(job: Plan) -> None:
    """Last before the model: a sweep's trial, which saves none, reads no image for this."""
    write_table(with_hashes(job.record, job.shards), Run(job.config.out).images_file)


def _announce(job: Plan, store: Store, bf16: bool, world: World) -> None:
    config, task = job.config, job.task
    if task:
        when = "" if task.hpi is None else f" at {task.hpi:g} hpi"
        counts = ", ".join(f"{len(task.rows(split))} {split}" for split in SPLITS)
        say(f"task {task.column}{when}: {counts}")
        say(f"positive class: {task.classes[-1]} (against {', '.join(task.classes[:-1])})")
        if not enough_to_fit(task.labels(task.rows("val")), len(task.classes)):
            say("validation has under ten of a class, so the last epoch is kept")
    for note in job.notes:
        say(note)
    say(
        f"{config.method} on {job.backbone}: batch size {job.batch_size}, lr {job.lr:g}, "
        f"{world.size} × {world.device.type}, {config.engine}, {'bf16' if bf16 else 'fp32'}, "
        f"{'resident' if isinstance(store, Resident) else 'streamed'} data"
    )


def _first_stage(job: Plan, probe: Probe) -> Iterator[Metrics]:
    run = Run(job.config.out)
    for line in _probe_frozen(run, probe) if job.config.unfreeze == 0 else _train_encoder(job, probe):
        if line.get("kept") and probe.world.is_main and probe.scores is not None:
            write_table(probe.scores.table("val"), run.validation_file)
        yield line


def _train_encoder(job: Plan, probe: Probe) -> Iterator[Metrics]:
    best = yield from fit(make_lesson(job, probe), Run(job.config.out), job.config)
    probe.encoder.load_state_dict(encoder_weights(best))


def _probe_frozen(run: Run, probe: Probe) -> Iterator[Metrics]:
    line = {"step": 0, "epoch": 0, **probe.score()[1], "kept": True, "views_per_second": 0.0}
    if probe.world.is_main:
        write_text(run.metrics_file, json.dumps(line) + "\n")
    yield line


def _train_classifier(job: Plan, encoder: Encoder, store: Store, world: World) -> None:
    run, task = Run(job.config.out), job.task
    model = Model(job.card, encoder).to(world.device)
    if not task:
        if world.is_main:
            _record_images(job)
            save_model(model, run.model_file)
            write_text(run.results_file, "{}\n")
        say("the shards have no labels, so there is no classifier: use this run as the --init of another")
        return

    say("fitting the classifier on the frozen encoder")
    rows, found = {split: task.rows(split) for split in SPLITS}, {}
    for split, read in (("train", store.read), ("val", store.read), ("test", job.shards.read)):
        found[split] = features(encoder, read, rows[split], world, symmetric=split != "train")
        if world.any_rank(world.stop.is_set())[0]:
            raise Interrupted(
                "Stopped after training the encoder, which is saved: the same command carries on."
            )
    if world.is_main:
        from embryo_dist.training.finalize import finalize

        model.classifier.load_state_dict(fit_classifier(found["train"], task.labels(rows["train"])))
        _record_images(job)
        finalize(run, model, task, rows, found, job.config, job.notes)
