from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp
from sklearn.metrics import average_precision_score, confusion_matrix, precision_score, roc_curve

from embryo_dist.evaluation.decisions import average_precision, decision_curve, weighted_precision
from embryo_dist.evaluation.metrics import measure
from tests.evaluation.simulating import binary, tied


@pytest.fixture
def independent():
    random = np.random.default_rng(0)
    score = random.random(300)
    return binary(random.random(300) < score, score, np.arange(300))


@pytest.mark.parametrize("classes", [2, 3])
def test_average_precision_equals_scikit_learns(classes):
    random = np.random.default_rng(0)
    scores, weights = tied(random, 60, classes), random.integers(0, 3, (4, 60)).astype(float)
    positive, found = scores.labels == classes - 1, average_precision(scores)
    assert found.value == pytest.approx(average_precision_score(positive, scores.score))
    assert found.interval[0] < found.value < found.interval[1]
    assert weighted_precision(positive, scores.score, weights) == pytest.approx(
        [average_precision_score(positive, scores.score, sample_weight=weight) for weight in weights]
    )


def test_npv_is_the_precision_of_the_negative_class(independent):
    found, cleared = measure(independent), independent.labels[independent.predictions == 0]
    assert found["npv"] == pytest.approx(
        precision_score(independent.labels, independent.predictions, pos_label=0)
    )
    exact = binomtest(int((cleared == 0).sum()), len(cleared)).proportion_ci()
    assert found["intervals"]["npv"] == pytest.approx(exact, abs=0.01)
    assert measure(binary([0, 1], [0.8, 0.9], list("ab")))["reasons"]["npv"] == "no embryo is predicted no"


def test_net_benefit_follows_from_each_thresholds_confusion_matrix(independent):
    scores = replace(independent, ablations={"covariates": independent.score[::-1]})
    policies = {"model": scores.score, "covariates": scores.score[::-1], "treat_all": 1, "treat_none": 0}
    for point in decision_curve(scores)[::8]:
        odds = point["threshold"] / (1 - point["threshold"])
        for name, score in policies.items():
            treated = np.broadcast_to(score, 300) >= point["threshold"]
            (_, false), (_, true) = confusion_matrix(scores.labels, treated)
            assert point[name] == pytest.approx((true - false * odds) / 300)
    point = decision_curve(scores)[24]
    gains = (scores.score >= 0.5) * (2 * scores.labels - 1)
    assert point["intervals"]["model"] == pytest.approx(ttest_1samp(gains, 0).confidence_interval(), abs=0.01)


@pytest.mark.parametrize("sensitivity", [0.01, 0.5, 0.7, 0.9, 0.999])
@pytest.mark.parametrize("digits", [1, 9])
def test_a_threshold_reaches_the_sensitivity_at_the_best_specificity(sensitivity, digits):
    random = np.random.default_rng(0)
    labels = np.arange(200) % 2
    scores = binary(labels, (0.1 + 0.2 * labels + 0.6 * random.random(200)).round(digits), np.arange(200))
    target = scores.target.with_rule(scores, sensitivity)
    false, true, _ = roc_curve(labels, scores.score, drop_intermediate=False)
    first = np.argmax(true >= sensitivity)
    for rounding in (1 - 1e-7, 1 + 1e-7):
        predicted = target.predict(scores.outputs * rounding)
        assert [predicted[labels == label].mean() for label in (0, 1)] == pytest.approx(
            [false[first], true[first]]
        )
