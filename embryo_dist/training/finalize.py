"""The end of `train`: fit and calibrate the readout, save the model, and only then score the test split."""

import json
import platform
import shutil
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist import __version__
from embryo_dist.data.task import Task
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted
from embryo_dist.evaluation.blind import find_overlap
from embryo_dist.evaluation.seen import read_record, with_hashes
from embryo_dist.evaluation.selection import Selection
from embryo_dist.files import write_text
from embryo_dist.inference.outliers import summarise
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.feature_cache import cached_features
from embryo_dist.models.saved import Model, save_model
from embryo_dist.outputs import RUN, claimed
from embryo_dist.runs import ModelSource, Run
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.tables import write_table
from embryo_dist.targets.covariates import covariate_values, encode
from embryo_dist.terminal import say
from embryo_dist.training.plan import Plan
from embryo_dist.training.readout import Examples, calibrate, cross_fit, fit_readout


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
            encoder, job.shards, task.rows(split), world, symmetric=split != "train" or _cross_fits(job)
        )
        if world.any_rank(world.stop.is_set())[0]:
            raise Interrupted(
                "Stopped after training the encoder, which is saved: the same command carries on."
            )
    if world.is_main:
        finish(job, encoder, features, world)


def finish(job: Plan, encoder: Encoder, features: dict[str, Tensor], world: World) -> None:
    """On the main rank, from the `features` of each split."""
    assert job.task
    model, calibration = _fit_model(job, encoder, job.task, features)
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
        inputs = gather_inputs([selection], [model] if model else None, features)
        write_report(inputs, job.config, run.folder, page=not job.config.nested)
    except PageNotDrawn as error:
        say(str(error))


def _fit_model(
    job: Plan, encoder: Encoder, task: Task, features: dict[str, Tensor]
) -> tuple[Model, dict[str, Any]]:
    """The model, and what was done to calibrate each target. Nothing of the test split has a say."""
    rows = {split: task.rows(split) for split in ("train", "val")}
    train, val = (_examples(task, task.samples(rows[split]), features[split]) for split in rows)
    readouts, calibration = defaultdict(list), {}
    unseen = _unseen(job, train.samples)
    for target in task.targets:
        alone = {part: fit_readout(target, part, train) for part in train.parts}
        if _cross_fits(job):
            held_out = cross_fit(target, train)
            held_out = held_out.take(held_out.samples.index.isin(unseen))
        else:
            held_out = Examples({part: alone[part].logits(val) for part in alone}, val.samples).of(target)
        both, calibration[target.name] = calibrate(list(alone.values()), held_out, job.config.sensitivity)
        readouts["classifier"].append(both)
        for part in alone if task.covariates else ():
            readouts[f"ablations.{part}"].append(calibrate([alone[part]], held_out)[0])

    model = Model(replace(job.card, targets=tuple(each.target for each in readouts["classifier"])), encoder)
    for name, each in readouts.items():
        weight = np.vstack([one.weight_over(train) for one in each])
        bias = np.concatenate([one.bias for one in each])
        model.get_submodule(name).load_state_dict(
            {"weight": torch.tensor(weight), "bias": torch.tensor(bias)}
        )
    model.summary = summarise(task.shards, rows, features)
    return model, calibration


def _cross_fits(job: Plan) -> bool:
    """A frozen encoder has learnt nothing from the training split, so all of it can calibrate."""
    return job.config.nested and job.config.unfreeze == 0


def _unseen(job: Plan, train: pd.DataFrame) -> pd.Index:
    """The training samples that can calibrate by cross-fitting: those that no ancestor has trained on."""
    if not (job.config.init and _cross_fits(job)):
        return train.index
    record = read_record(job.config.init, job.shards)
    overlap = find_overlap(record, job.shards, ("train",), job.config.unrelated_ids)
    return train.index[overlap.can_serve(train["split"])]


def _examples(task: Task, samples: pd.DataFrame, features: Tensor) -> Examples:
    covariates = encode(task.covariates, covariate_values(task.covariates, samples)).numpy()
    return Examples(
        {"images": features.numpy()} | ({"covariates": covariates} if task.covariates else {}), samples
    )


def _save(job: Plan, model: Model, calibration: dict[str, Any]) -> None:
    run = Run(job.config.out)
    write_table(with_hashes(job.record, job.shards), run.images_file)
    save_model(model, run.model_file)
    libraries = {name: version(name) for name in ("torch", "timm", "scikit-learn", "numpy")}
    versions = {"embryo-dist": __version__, "python": platform.python_version(), **libraries}
    provenance = {"trained_with": versions, "calibration": calibration, "notes": job.notes}
    write_text(run.provenance_file, json.dumps(provenance, indent=2, ensure_ascii=False) + "\n")
    shutil.rmtree(run.checkpoints, ignore_errors=True)
