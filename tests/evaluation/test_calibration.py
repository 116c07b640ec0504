import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import recall_score

from embryo_dist.evaluation.calibration import calibrate, enough_to_fit, fit_temperature
from embryo_dist.evaluation.scores import call, logits
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.saved import Model
from tests.evaluation.simulating import card


def overconfident(shares):
    """A class-balanced model, three times too sure, of weakly separated Gaussian classes; and a sampler."""
    classes = len(shares)
    model = Model(card(classes), Encoder("cbr-tiny", 3, 32))
    model.classifier.load_state_dict(
        {"weight": 3 * 0.6 * torch.eye(classes, 256), "bias": torch.zeros(classes)}
    )
    random = np.random.default_rng(0)

    def sample(count):
        labels = random.choice(classes, count, p=shares)
        return torch.tensor(random.normal(size=(count, 256)) + 0.6 * np.eye(classes, 256)[labels]), labels

    return model, sample


@pytest.mark.parametrize("shares", [(0.95, 0.05), (0.05, 0.95), (0.9, 0.06, 0.04)])
def test_scores_become_probabilities_and_rare_classes_are_still_called(shares):
    model, sample = overconfident(shares)
    assert calibrate(model, *sample(10_000))["temperature"] == pytest.approx(3, rel=0.12)
    features, labels = sample(10_000)
    probabilities = logits(model, features).softmax(1).numpy()
    assert probabilities.mean(0) == pytest.approx(shares, abs=0.01)
    assert recall_score(labels, probabilities.argmax(1), average=None).min() < 0.05
    assert recall_score(labels, call(model.card, probabilities), average=None).min() > 0.45
    assert model.card.calibrated


def test_nothing_is_fitted_on_under_ten_of_a_class():
    assert enough_to_fit(np.repeat([0, 1], 10), 2)
    assert not enough_to_fit(np.repeat([0, 1], 10), 3)
    assert not enough_to_fit(np.array([]), 2)
    model, sample = overconfident((0.5, 0.5))
    before = model.classifier.weight.clone()
    assert not calibrate(model, sample(109)[0], np.repeat([0, 1], [100, 9]))["fitted"]
    assert torch.equal(model.classifier.weight, before)
    assert (model.card.threshold, model.card.calibrated) == (0.5, False)


@pytest.mark.parametrize("scale", [1, 300])
def test_separable_validation_gives_no_certainty(scale):
    labels = np.repeat([0, 1], 10)
    found = scale * np.eye(2)[labels]
    temperature, shift = fit_temperature(found, labels)
    assert softmax(found / temperature + shift, axis=1)[-1, 1] == pytest.approx(11 / 12, abs=1e-3)


def test_backward_validation_does_not_turn_the_model_round():
    labels = np.repeat([0, 1], 10)
    assert fit_temperature(np.eye(2)[1 - labels], labels)[0] > 0
