"""Synthetic scores, clustered by patient."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.evaluation.scores import Scores
from embryo_dist.models.saved import Card


def card(classes=2, **fields):
    names = ("no", "yes") if classes == 2 else tuple("abcdefg"[:classes])
    stored = Preprocessing(size=32, channels=3)
    known = {"backbone": "cbr-tiny", "method": "ce", "preprocessing": stored, "task": "t", "classes": names}
    return Card(**known | fields)


def binary(labels, score, patients, **columns):
    samples = pd.DataFrame({"embryo": np.arange(len(labels)).astype(str), "patient": patients, **columns})
    score = np.asarray(score, float)
    return Scores(card(), samples, np.asarray(labels, int), np.column_stack([1 - score, score]))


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
    samples = pd.DataFrame({"embryo": np.arange(count), "patient": random.integers(0, 12, count)})
    return Scores(card(classes), samples, labels, softmax(logits, axis=1).round(12))
