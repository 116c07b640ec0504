"""`evaluate --recalibrate`: a copy of a model that is calibrated for a new site, and its report."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist.config.evaluation import EvaluateConfig
from embryo_dist.data.folds import deal
from embryo_dist.distributed.world import alone
from embryo_dist.errors import UserError
from embryo_dist.evaluation.recalibration import Recalibration, cross_fitted, too_few
from embryo_dist.evaluation.seen import read_record, record_of, shards_name, with_hashes
from embryo_dist.evaluation.selection import Selection
from embryo_dist.files import write_text
from embryo_dist.inference.ensemble import open_models
from embryo_dist.models.saved import Model, save_model
from embryo_dist.outputs import RECALIBRATION, claimed
from embryo_dist.reports.inputs import Recalibrated, encode_rows, scored_inputs
from embryo_dist.reports.report import write_report
from embryo_dist.runs import FOLDS_FILE, Run, fold_folder
from embryo_dist.shards.splitting import link_patients
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.tables import write_table
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.covariates import covariate_values
from embryo_dist.targets.scores import ABLATIONS
from embryo_dist.terminal import say

FOLDS = 5


def recalibrate(selections: Sequence[Selection], config: EvaluateConfig, out: Path) -> dict[str, Any]:
    """`selections` are of one model, or of a cross-validation's. `out` becomes a model of the same form."""
    first, task = selections[0], selections[0].task
    if config.sensitivity and not any(isinstance(target, Binary) for target in task.targets):
        raise UserError(
            "--sensitivity sets the threshold between two classes, and no task has two: leave it out."
        )
    samples = task.samples(task.rows(first.split))
    folds, chosen, notes = _plan(first, samples)
    subject = {
        "model": str(first.source.owner),
        "models": len(selections),
        "shards": task.shards.fingerprint,
        "split": first.split,
        "where": first.where,
        "sensitivity": config.sensitivity,
    }
    mark = json.dumps(subject, indent=2) + "\n"
    with claimed(
        RECALIBRATION, out, [task.shards.location, *(each.source.file for each in selections)], mark
    ):
        models = open_models([each.source for each in selections], alone().device)
        features = encode_rows(models, task, first.split)
        inputs = scored_inputs(
            [replace(each, notes=each.notes + notes) for each in selections], models, features
        )
        after, changes = list(inputs.test), {}
        for index in chosen:
            target = after[index].target
            sensitivity = config.sensitivity or getattr(target, "sensitivity", None)
            crossed, fitted = {}, {}
            for name in ("classifier", *after[index].ablations):
                logits = np.stack(
                    [_logits(*each, samples, name, index) for each in zip(models, features, strict=True)]
                )
                crossed[name] = cross_fitted(target, logits, samples, folds, sensitivity)
                fitted[name] = Recalibration.fit(target, logits, samples, sensitivity)
                for model in models:
                    _apply(model, name, index, fitted[name])
            after[index] = replace(
                crossed.pop("classifier"),
                target=fitted["classifier"].target,
                ablations={name: scores.score for name, scores in crossed.items()},
            )
            changes[index] = Recalibrated(inputs.test[index], fitted["classifier"].scale)
        write_text(out / RECALIBRATION.marks[0], mark)
        _save(selections, models, samples, out)
        results = write_report(replace(inputs, test=after, recalibrated=changes), config, out)
    say(f"The recalibrated model is {out}: name that folder to `predict`, `export` or `evaluate`.")
    return results


def _plan(selection: Selection, samples: pd.DataFrame) -> tuple[np.ndarray, list[int], tuple[str, ...]]:
    """Each sample's fold, the targets that have enough labels here, and a note for each of the others."""
    task, folds = selection.task, np.zeros(1)
    reasons: list[str | None] = ["no labels"] * len(task.targets)
    if len(samples):
        names = [target.name for target in task.targets]
        folds = deal(samples, link_patients(task.shards.samples), names, FOLDS).to_numpy()
        reasons = [too_few(target, samples, folds) for target in task.targets]
    lacks = f"without one of its {FOLDS} folds, this site has"
    if all(reasons):
        raise UserError(f"There is too little to recalibrate on: {lacks} {reasons[0]}. Label more of them.")
    notes = tuple(
        f"The task {target.name} is left as it was: {lacks} {reason}."
        for target, reason in zip(task.targets, reasons, strict=True)
        if reason
    )
    return folds, [index for index, reason in enumerate(reasons) if not reason], notes


def _readout(model: Model, name: str, index: int) -> tuple[Tensor, Tensor]:
    """One target's rows of the weight and the bias, of the classifier or of an ablation. They are views."""
    layer = model.ablations[name] if name in ABLATIONS else model.classifier
    weight, bias = (parameter.detach().split(model.widths)[index] for parameter in layer.parameters())
    return weight, bias


def _logits(model: Model, features: Tensor, samples: pd.DataFrame, name: str, index: int) -> Floats:
    weight, bias = (each.cpu().double() for each in _readout(model, name, index))
    inputs = model.inputs(features.cpu().double(), covariate_values(model.card.covariates, samples))
    return (inputs @ weight.T + bias).numpy()


def _apply(model: Model, name: str, index: int, fitted: Recalibration) -> None:
    weight, bias = _readout(model, name, index)
    weight.mul_(fitted.scale)
    bias.copy_(fitted.scale * bias.cpu().double() + torch.from_numpy(fitted.shift))
    if name not in ABLATIONS:
        targets = model.card.targets
        model.card = replace(model.card, targets=(*targets[:index], fitted.target, *targets[index + 1 :]))


def _save(selections: Sequence[Selection], models: Sequence[Model], samples: pd.DataFrame, out: Path) -> None:
    """Each model after its record of seen patients, who now include these."""
    shards, crossval = selections[0].task.shards, selections[0].source.crossval
    site = record_of(samples.assign(split="val"), shards)
    for fold, (selection, model) in enumerate(zip(selections, models, strict=True)):
        there = Run(fold_folder(out, fold) if crossval else out)
        record = pd.concat([read_record(selection.source.path, shards), site], ignore_index=True)
        write_table(with_hashes(record, shards), there.images_file)
        model.card = replace(model.card, recalibrated_on=(*model.card.recalibrated_on, shards_name(shards)))
        save_model(model, there.model_file)
    if crossval:
        write_text(out / FOLDS_FILE, (crossval / FOLDS_FILE).read_text())
