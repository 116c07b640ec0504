"""Grades and numbers: their metrics, intervals and readouts."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import binomtest, somersd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, mean_absolute_error

from embryo_dist.evaluation.metrics import measure
from embryo_dist.stats import bootstrap
from embryo_dist.stats.fitting import BIAS_VARIANCE
from embryo_dist.targets import ordered
from embryo_dist.targets.numeric import Numeric
from embryo_dist.targets.ordinal import Ordinal
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import FREEDOM
from embryo_dist.training.readout import Examples, calibrate, fit_readout

GRADES, NUMBER = Ordinal(name="t", classes=tuple("edcba")), Numeric(name="t")


def simulated(target, random, patients):
    """Each patient has her own quality, and her own error in the scores."""
    owner = np.repeat(np.arange(patients), random.integers(1, 7, patients))
    quality, error = random.normal(0, 0.7, (2, patients))[:, owner] + random.normal(0, 0.8, (2, len(owner)))
    labels, score = 2 + quality, 2 + 0.7 * (quality + error)
    if target is NUMBER:
        outputs = score[:, None]
    else:
        labels, outputs = labels.round().clip(0, 4), softmax(-((score.round(1)[:, None] - range(5)) ** 2), 1)
    cells = np.array(target.classes)[labels.astype(int)] if target.classes else labels.astype(str)
    return Scores(
        target, pd.DataFrame({"patient": owner, "t": cells}), labels, outputs, target.predict(outputs)
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_of_grades_equal_their_oracles_in_a_resample(seed):
    random = np.random.default_rng(seed)
    scores = simulated(GRADES, random, 15)
    times = random.integers(0, 3, len(scores))
    drawn = scores.take(np.repeat(np.arange(len(scores)), times))
    labels, predictions = drawn.labels, drawn.predictions
    found = {name: value for name, (value,) in ordered.metrics(scores, times[None] * 1.0).items()}
    assert found == pytest.approx({
        "concordance": (somersd(labels, drawn.score).statistic + 1) / 2,
        "kappa": cohen_kappa_score(labels, predictions, labels=range(5), weights="quadratic"),
        "mae": mean_absolute_error(labels, predictions),
        "within_one": np.mean([abs(a - b) <= 1 for a, b in zip(labels, predictions, strict=True)]),
    })  # fmt: skip


def test_the_mean_error_of_numbers_equals_scikit_learns():
    scores = simulated(NUMBER, np.random.default_rng(0), 15)
    assert scores.metrics()["mae"] == pytest.approx(mean_absolute_error(scores.labels, scores.score))


@pytest.mark.parametrize("target", [GRADES, NUMBER], ids=["grades", "number"])
@pytest.mark.parametrize("patients", [25, pytest.param(100, marks=pytest.mark.slow)])
def test_intervals_cover_the_truth(target, patients, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 500)
    random = np.random.default_rng(0)
    truth = simulated(target, random, 40_000).metrics()
    found = [measure(simulated(target, random, patients))["intervals"] for _ in range(250)]
    coverage = {
        name: np.mean([each[name][0] <= truth[name] <= each[name][1] for each in found])
        for name in ordered.TITLES
    }
    print(coverage)
    assert all(0.91 <= share <= 0.99 for share in coverage.values()), coverage


def test_a_few_embryos_that_are_all_graded_rightly_are_no_certainty():
    samples = pd.DataFrame({"patient": range(20), "t": [*GRADES.classes] * 4})
    found = measure(Scores.of(GRADES, samples, np.tile(np.eye(5), (4, 1))))
    wrong = 1 - binomtest(20, 20).proportion_ci().low  # So many might yet be wrong, by four grades at worst.
    assert (found["kappa"], found["mae"]) == (1, 0)
    assert found["intervals"]["mae"] == pytest.approx([0, 4 * wrong])
    assert found["intervals"]["kappa"] == pytest.approx([1 - 2 * wrong, 1])


def graded(random, count, weight, bias):
    inputs = random.normal(size=(count, len(weight)))
    labels = (np.outer(inputs @ weight, range(5)) + bias + random.gumbel(size=(count, 5))).argmax(1)
    return inputs, labels, pd.DataFrame({"t": np.array(GRADES.classes)[labels]})


@pytest.mark.parametrize("bias", [[0, 1, 1.5, 1, 0], [0, 1, -99, 1, 0]], ids=["all grades", "one absent"])
def test_the_ordinal_fit_equals_newtons_method(bias):
    inputs, labels, samples = graded(np.random.default_rng(0), 80, np.array([1, -0.5, 0]), np.array(bias))
    # A conditional logit: each grade's row of the design is its step times the inputs, and its own dummy.
    design = np.concatenate([inputs[:, None] * np.arange(-2, 3)[:, None], np.tile(np.eye(5), (80, 1, 1))], 2)
    precision, point = np.diag([3 / FREEDOM] * 3 + [1 / BIAS_VARIANCE] * 5), np.zeros(8)
    for _ in range(30):
        chances = softmax(design @ point, 1)
        centred = design - np.einsum("nk,nkd->nd", chances, design)[:, None]
        curvature = np.einsum("nk,nkd,nke->de", chances, centred, centred) + precision
        point += np.linalg.solve(curvature, centred[range(80), labels].sum(0) - precision @ point)
    weight, bias = GRADES.fit(inputs, samples)
    assert softmax(inputs @ weight.T + bias, 1) == pytest.approx(softmax(design @ point, 1), abs=1e-4)


def test_two_grades_are_a_logistic_regression():
    inputs, labels, _ = graded(np.random.default_rng(0), 200, np.array([1, -0.5, 0]), 0)
    samples = pd.DataFrame({"t": np.where(labels > 2, "a", "b")})
    weight, _ = Ordinal(name="t", classes=("b", "a")).fit(inputs, samples)
    expected = LogisticRegression(C=FREEDOM / 3, tol=1e-10).fit(inputs, labels > 2).coef_[0]
    assert weight[1] - weight[0] == pytest.approx(expected, abs=1e-3)


def fitted(target, train, val):
    readout = fit_readout(target, "images", train)
    return calibrate([readout], Examples({"images": readout.logits(val)}, val.samples))[0]


def test_each_grade_is_predicted_as_often_as_it_occurs():
    random = np.random.default_rng(0)
    drawn = (graded(random, 10_000, np.array([0.4, 0]), np.array([0, 1, 2, 1, 0])) for _ in range(3))
    train, val, test = (Examples({"images": inputs}, samples) for inputs, _, samples in drawn)
    scores = fitted(GRADES, train, val).scores(test)
    shares = GRADES.counts(scores.labels) / len(scores)
    assert GRADES.counts(scores.predictions) / len(scores) == pytest.approx(shares, abs=0.03)
    assert scores.outputs.mean(0) == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize(("unit", "origin"), [(1e-15, 0), (1e12, 0), (1, 1e6)])
def test_the_unit_of_a_number_changes_nothing_else(unit, origin):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2, 60, 4))
    numbers = inputs[..., 0] * [[1], [0.5]] + [[0], [0.7]] + random.normal(0, 0.3, (2, 60))

    def estimates(numbers):
        train, val = (
            Examples({"images": x}, pd.DataFrame({"t": y.astype(str)}))
            for x, y in zip(inputs, numbers, strict=True)
        )
        return fitted(NUMBER, train, val).scores(val).score

    plain = estimates(numbers)
    assert np.polyfit(plain, numbers[1], 1) == pytest.approx([1, 0], abs=1e-4)
    assert (estimates(numbers * unit + origin) - origin) / unit == pytest.approx(plain, abs=1e-4)
