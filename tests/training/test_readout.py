import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score

from embryo_dist.training.readout import Examples, Readout, calibrate
from tests.evaluation.simulating import target


def samples(readout, labels):
    return pd.DataFrame({"t": np.array(readout.target.classes)[labels]})


def examples(readout, features, labels):
    return Examples({"images": features}, samples(readout, labels))


def calibrated(readout, given):
    return calibrate([readout], Examples({"images": readout.logits(given)}, given.samples))


def scaled(scale, classes=2):
    return Readout(target(classes), {"images": scale * np.eye(classes)}, np.zeros(classes))


@pytest.mark.parametrize("shares", [(0.95, 0.05), (0.05, 0.95), (0.9, 0.06, 0.04)])
def test_scores_become_probabilities_and_rare_classes_are_still_predicted(shares):
    """The readout is class-balanced, and three times too sure of weakly separated Gaussian classes."""
    classes, random = len(shares), np.random.default_rng(0)
    readout = scaled(3 * 0.6, classes)

    def sample():
        labels = random.choice(classes, 20_000, p=shares)
        features = random.normal(size=(len(labels), classes)) + 0.6 * np.eye(classes)[labels]
        return examples(readout, features, labels)

    readout, record = calibrated(readout, sample())
    assert record["temperature"] == pytest.approx(3, rel=0.12)
    scores = readout.scores(sample())
    assert scores.outputs.mean(0) == pytest.approx(shares, abs=0.01)
    assert recall_score(scores.labels, scores.outputs.argmax(1), average=None).min() < 0.05
    assert recall_score(scores.labels, scores.predictions, average=None).min() > 0.45
    assert readout.target.calibrated


@pytest.mark.parametrize("counts", [(100, 9), (10, 10, 0), (0, 0)])
def test_nothing_is_fitted_on_under_ten_of_a_class(counts):
    readout, labels = scaled(1, len(counts)), np.repeat(range(len(counts)), counts)
    found, record = calibrated(readout, examples(readout, np.eye(len(counts))[labels], labels))
    assert found.weights == readout.weights and found.target == readout.target and not record["fitted"]


@pytest.mark.parametrize("scale", [1, 300])
def test_separable_validation_gives_no_certainty(scale):
    readout, labels = scaled(scale), np.repeat([0, 1], 10)
    given = examples(readout, np.eye(2)[labels], labels)
    assert calibrated(readout, given)[0].scores(given).score[-1] == pytest.approx(11 / 12, abs=1e-3)


def test_backward_validation_does_not_turn_the_model_round():
    readout, labels = scaled(1), np.repeat([0, 1], 10)
    assert calibrated(readout, examples(readout, np.eye(2)[1 - labels], labels))[1]["temperature"] > 0
