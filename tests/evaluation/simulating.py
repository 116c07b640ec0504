"""Synthetic scores, clustered by patient."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.models.saved import Card
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.scores import Scores


def target(classes=2, **fields):
    names = {2: ("no", "yes")}.get(classes) or (
        tuple("abcdefg"[:classes]) if type(classes) is int else classes
    )
    return (Binary if len(names) == 2 else Multiclass)(**{"name": "t", "classes": names} | fields)


def card(classes=2, backbone="cbr-tiny", **fields):
    stored = Preprocessing(size=32, channels=3)
    return Card(backbone=backbone, method="ce", preprocessing=stored, targets=[target(classes, **fields)])


def scored(target, labels, outputs, patients, **columns):
    cells = np.array(target.classes)[np.asarray(labels, int)]
    known = {"embryo": np.arange(len(labels)).astype(str), "patient": patients, "t": cells}
    return Scores.of(target, pd.DataFrame(known | columns), outputs)


def binary(labels, score, patients, **columns):
    score = np.asarray(score, float)
    return scored(target(), labels, np.column_stack([1 - score, score]), patients, **columns)


def clustered(random, patients, separation):
    """Each patient has her own odds of a positive, and her own error in the scores."""
    owner = np.repeat(np.arange(patients), random.integers(1, 9, patients))
    labels = random.random(len(owner)) < expit(random.normal(-0.3, 1, patients))[owner]
    noise = random.normal(0, 0.8, patients)[owner] + random.normal(0, 0.6, len(owner))
    return binary(labels, expit(separation * (labels - 0.5) + noise), owner)


def tied(random, count, classes):
    """Few distinct scores, so many ties. Every class is present."""
    labels = random.permutation(np.arange(count) % classes)
    logits = random.integers(0, 3, (count, classes)) + np.eye(classes)[labels]
    return scored(target(classes), labels, softmax(logits, axis=1).round(12), random.integers(0, 12, count))
