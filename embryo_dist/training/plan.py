"""Turn a config into a plan, finding every mistake in it before any GPU work."""

import dataclasses
import functools
import importlib.util
from dataclasses import dataclass

import numpy as np
import pandas as pd

from embryo_dist.config.schema import flag
from embryo_dist.config.training import Recipe, TrainConfig
from embryo_dist.data.task import Task, choose_columns, choose_task
from embryo_dist.distributed.launch import count_ranks
from embryo_dist.errors import UserError
from embryo_dist.evaluation.blind import blind, find_overlap
from embryo_dist.evaluation.checks import check_report_options
from embryo_dist.evaluation.seen import patient_list, read_record, record_of, training_digest, unknown_record
from embryo_dist.methods.method import Method, find_method
from embryo_dist.models.backbone import Backbone, plan_backbone
from embryo_dist.models.saved import Card
from embryo_dist.outputs import RUN, check_output
from embryo_dist.runs import Run
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.shards.verify import check_splits_apart
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.tables import read_table
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.columns import UNKNOWN
from embryo_dist.training.defaults import with_defaults


@dataclass(frozen=True, eq=False)
class Plan:
    config: TrainConfig
    """With nothing in its recipe left to decide."""
    shards: Shards
    task: Task | None
    """None for an unsupervised method on shards that have no labels."""
    rows: Indices
    """The samples that train the encoder."""
    backbone: Backbone
    record: pd.DataFrame
    """What the model will have seen, through `--init` too."""
    notes: tuple[str, ...]
    """How the labels were read, who is left out as already seen, and what could not be checked."""
    batch_size: int
    epochs: int
    lr: float
    patience: int

    @property
    def method(self) -> type[Method]:
        return find_method(self.config.method)

    @property
    def patients(self) -> pd.DataFrame:
        return patient_list(self.record)

    @property
    def card(self) -> Card:
        """The model's description, as far as it is known before training."""
        return Card(
            backbone=self.backbone.name,
            architecture=self.backbone.architecture,
            method="frozen" if self.config.unfreeze == 0 else self.config.method,
            preprocessing=self.shards.manifest.preprocessing,
            hpi=self.config.hpi,
            targets=self.task.targets if self.task else (),
            covariates=self.task.covariates if self.task else (),
            trained_on=training_digest(self.shards, self.config.all_patients),
        )


def plan(config: TrainConfig, ranks: int | None = None) -> Plan:
    """Check `config` for a job of so many `ranks` (default: this machine's), and fetch its weights."""
    ranks, run = ranks or count_ranks(config.devices), Run(config.out)
    check_output(RUN, run.folder, [config.data])
    stored = run.config() if run.config_file.exists() else None
    shards, task = _data(config, stored)
    supervised = find_method(config.method).supervised
    rows = task.rows("train") if task and supervised else np.flatnonzero(shards.samples["split"] == "train")
    if len(rows) < 2:
        raise UserError("The training split has fewer than two samples: build the shards from more embryos.")
    check_report_options(shards, config, task.targets if task else ())
    _check_options(config, shards)
    backbone = plan_backbone(config, shards.shape)

    config = with_defaults(config, stored, ranks=ranks, samples=len(rows), pretrained=backbone.pretrained)
    assert config.batch_size and config.epochs and config.lr and config.patience
    resolved = config.batch_size, config.epochs, config.lr, config.patience
    config = dataclasses.replace(config, backbone=backbone.option)
    if task:
        config = _with_task(config, task)
    task, record, notes = _blinded(config, shards, task, rows, backbone)
    job = Plan(config, shards, task, rows, backbone, record, notes, *resolved)
    check_unchanged(job)
    return job


def _data(config: TrainConfig, stored: TrainConfig | None) -> tuple[Shards, Task | None]:
    shards = open_shards(config.data)
    if shards.manifest.format == 1 and not stored:
        _check_splits(config.data, shards.fingerprint)
    if not (find_method(config.method).supervised or shards.manifest.labels or config.task or config.folds):
        return shards, None
    left_open = not (config.positive or config.order or config.numeric_tasks or config.transfer)
    if stored and left_open and list(stored.tasks) == choose_columns(shards, config):
        # An earlier release may have chosen another, or taken letter grades to have no order.
        config = dataclasses.replace(config, positive=stored.positive)
    task = choose_task(shards, config, frozen=config.unfreeze == 0)
    task.check("all")
    if config.sensitivity and not any(isinstance(target, Binary) for target in task.targets):
        raise UserError(
            "--sensitivity sets the threshold between two classes, and no task has two: leave it out."
        )
    if config.nested and not len(task.rows("test")):
        fix = "name the others with --where" if isinstance(config.folds, str) else "use fewer --folds"
        raise UserError(f"The fold has no labelled embryo: {fix}.")
    return task.shards, task


def _with_task(config: TrainConfig, task: Task) -> TrainConfig:
    """`config` with what it left open of the task."""
    first, *others = task.targets
    lone_classes = first.kind in ("binary", "multiclass") and not (others or config.order)
    # Planned again, --positive would make a class of `unknown`.
    harmless = config.positive or not task.written[first.name].isin(UNKNOWN).any()
    positive = first.positive if lone_classes and harmless else config.positive
    return dataclasses.replace(
        config, task=tuple(choose_columns(task.shards, config)), hpi=task.hpi, positive=positive
    )


@functools.cache
def _check_splits(location: str, _fingerprint: str) -> None:
    """It reads every image, and a sweep plans many runs."""
    check_splits_apart(open_shards(location))


def _check_options(config: TrainConfig, shards: Shards) -> None:
    if config.engine != "ddp" and not importlib.util.find_spec("deepspeed"):
        raise UserError(f"--engine {config.engine} needs DeepSpeed: install embryo-dist's `deepspeed` extra.")
    if config.albumentations is not None:
        from embryo_dist.data.pipeline import check_pipeline

        check_pipeline(config.albumentations, shards.shape)


def _blinded(
    config: TrainConfig, shards: Shards, task: Task | None, rows: Indices, backbone: Backbone
) -> tuple[Task | None, pd.DataFrame, tuple[str, ...]]:
    """The task without those whom the ancestor has seen, the run's record, and its notes."""
    records = [read_record(config.init, shards)] if config.init else [unknown_record()] * backbone.unrecorded
    notes = task.notes if task else ()
    if task and records:
        overlap = find_overlap(records[0], shards, ("val", "test"), config.unrelated_ids)
        task, of_test = blind(task, overlap, "test", config.nested)
        task, of_val = blind(task, overlap, "val", config.nested)
        notes += overlap.notes + of_val + of_test
    used = np.r_[rows, task.rows("val"), task.rows("test")] if task else rows
    return task, pd.concat([record_of(shards.samples.iloc[used], shards), *records], ignore_index=True), notes


def check_unchanged(job: Plan) -> None:
    """Refuse a folder that holds another run."""
    config, run = job.config, Run(job.config.out)
    if not run.config_file.exists():
        return
    earlier = run.config()
    # The batch is first, as other defaults follow it.
    for name in ("batch_size", *(field.name for field in dataclasses.fields(Recipe))):
        if getattr(earlier, name) != getattr(config, name):
            raise UserError(
                f"{run.folder} holds a run with {flag(name)} {getattr(earlier, name)}, not "
                f"{getattr(config, name)}: repeat its options, or choose another --out."
            )
    if not run.is_on(job.shards.fingerprint):
        raise UserError(f"{run.folder} holds a run on other shards: name those, or choose another --out.")
    planned = sorted(job.patients.values.tolist())
    if run.patients_file.exists() and sorted(read_table(run.patients_file).values.tolist()) != planned:
        raise UserError(
            f"{run.folder} holds a run on other patients, as its --init or its folds have changed: "
            "choose another --out."
        )
