"""The samples that a report shows, each beside its Grad-CAM."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from embryo_dist.evaluation.transfers import without_discarded
from embryo_dist.inference.gradcam import grad_cam, overlay, visible
from embryo_dist.reports.inputs import ReportInputs
from embryo_dist.reports.page import picture
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.targets.scores import Scores

CASES = 8


@dataclass(frozen=True)
class Case:
    embryo: str
    label: str
    prediction: str
    image: str
    heat: str


def gallery(inputs: ReportInputs, target: int, count: int, *, right: bool) -> list[Case]:
    """Out of fold, each map is that of the sample's own fold. An ensemble's are those of its first model."""
    scores = without_discarded(inputs.test[target]).labelled()
    cases = scores.take(_order(scores, right)[:count])
    pixels = inputs.selections[0].task.shards.read(cases.samples.index.to_numpy())
    models = (
        cases.samples["fold_"].cat.codes.to_numpy() if "fold_" in cases.samples else np.zeros(len(cases), int)
    )
    heats = np.empty(pixels.shape[:3], np.float32)
    for model in np.unique(models):
        own = models == model
        heats[own] = grad_cam(inputs.models[model], pixels[own], cases.predictions[own], target)
    images = [visible(sample, inputs.models[0].card.preprocessing.colour) for sample in pixels]
    names = cases.samples[["embryo", cases.target.name]].to_numpy()
    return [
        Case(embryo, label, prediction, picture(image), picture(overlay(image, heat)))
        for (embryo, label), prediction, image, heat in zip(
            names, _described(cases), images, heats, strict=True
        )
    ]


def _order(scores: Scores, right: bool) -> Indices:
    """The surest right or wrong predictions, the classes in turn. Of numbers, the nearest or the furthest."""
    if not scores.target.classes:
        by_error = np.argsort(np.abs(scores.predictions - scores.labels), kind="stable")
        return by_error[: len(scores) // 2] if right else by_error[len(scores) // 2 :][::-1]
    predicted = scores.predictions.astype(int)
    surest = np.argsort(-scores.outputs[np.arange(len(scores)), predicted], kind="stable")
    surest = surest[(predicted == scores.labels)[surest] == right]
    turn = pd.Series(surest).groupby(predicted[surest]).cumcount().to_numpy()
    return surest[np.argsort(turn, kind="stable")]


def _described(cases: Scores) -> list[str]:
    if not (classes := cases.target.classes):
        return [f"{number:.4g}" for number in cases.predictions]
    each = zip(cases.predictions.astype(int), cases.outputs, strict=True)
    return [f"{classes[index]} ({probabilities[index]:.2f})" for index, probabilities in each]
