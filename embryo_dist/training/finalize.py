"""The end of `train`: fit and calibrate the readout, save the model, and only then score the test split."""

import json
import platform
import shutil
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from embryo_dist import __version__
from embryo_dist.data.task import Task
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted
from embryo_dist.evaluation.seen import with_hashes
from embryo_dist.evaluation.selection import Selection
from embryo_dist.files import write_text
from embryo_dist.inference.outliers import summarise
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.feature_cache import cached_features
from embryo_dist.models.saved import Card, Model, save_model
from embryo_dist.outputs import RUN, claimed
from embryo_dist.runs import ModelSource, Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.tables import write_table
from embryo_dist.terminal import say
from embryo_dist.training.plan import Plan
from embryo_dist.training.readout import calibrate, fit_readout


def finalize(job: Plan, encoder: Encoder, world: World) -> None:
    if not (task := job.task):
        if world.is_main:
            _save(job, Model(job.card, encoder), {})
            _report(job)
        return

    say("fitting the classifier on the frozen encoder")
    features = {}
    for split in SPLITS:
        features[split] = cached_features(
            encoder, job.shards, task.rows(split), world, symmetric=split != "train"
        )
        if world.any_rank(world.stop.is_set())[0]:
            raise Interrupted(
                "Stopped after training the encoder, which is saved: the same command carries on."
            )
    if world.is_main:
        model, calibration = _fit_model(job.card, encoder, task, features)
        _save(job, model.to(world.device), calibration)
        _report(job, model, features)


def report_again(job: Plan) -> None:
    """For a run that has its model, and has lost or never written its report."""
    with claimed(RUN, job.config.out):
        _report(job)


def _report(job: Plan, model: Model | None = None, features: dict[str, Tensor] | None = None) -> None:
    from embryo_dist.reports.inputs import gather_inputs
    from embryo_dist.reports.report import PageNotDrawn, write_report

    run = Run(job.config.out)
    if not job.task:
        write_text(run.results_file, "{}\n")
        say("the shards have no labels, so there is no classifier: use this run as the --init of another")
        return
    selection = Selection(ModelSource(run.model_file, run), job.task, "test", job.notes)
    try:
        write_report(gather_inputs(selection, model, features), job.config, run.folder)
    except PageNotDrawn as error:
        say(str(error))


def _fit_model(
    card: Card, encoder: Encoder, task: Task, features: dict[str, Tensor]
) -> tuple[Model, dict[str, Any]]:
    """The model, and what was done to calibrate each target. Nothing of the test split has a say."""
    rows = {split: task.rows(split) for split in ("train", "val")}
    readout = fit_readout(task.target, features["train"], task.samples(rows["train"]))
    readout, calibration = calibrate(readout, features["val"], task.samples(rows["val"]))
    model = Model(replace(card, targets=(readout.target,)), encoder)
    model.classifier.load_state_dict(
        {"weight": torch.tensor(readout.weight), "bias": torch.tensor(readout.bias)}
    )
    model.summary = summarise(task.shards, rows, features)
    return model, {task.target.name: calibration}


def _save(job: Plan, model: Model, calibration: dict[str, Any]) -> None:
    run = Run(job.config.out)
    write_table(with_hashes(job.record, job.shards), run.images_file)
    save_model(model, run.model_file)
    libraries = {name: version(name) for name in ("torch", "timm", "scikit-learn", "numpy")}
    versions = {"embryo-dist": __version__, "python": platform.python_version(), **libraries}
    provenance = {"trained_with": versions, "calibration": calibration, "notes": job.notes}
    write_text(run.provenance_file, json.dumps(provenance, indent=2, ensure_ascii=False) + "\n")
    shutil.rmtree(run.checkpoints, ignore_errors=True)
