import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import linregress

from embryo_dist.evaluation.calibration import calibration, logistic_line, straight_line
from embryo_dist.targets.numeric import Numeric
from embryo_dist.targets.scores import Scores
from tests.evaluation.simulating import binary, clustered


def statsmodels(labels, score, **options):
    odds, family = logit(score), sm.families.Binomial()
    slope = sm.GLM(labels, sm.add_constant(odds), family)
    intercept = sm.GLM(labels, np.ones(len(odds)), family, offset=odds)
    return slope.fit(**options), intercept.fit(**options)


@pytest.mark.parametrize(("stretch", "shift"), [(1, 0), (4, 0), (0.02, 0), (1, -9), (-1, 2)])
def test_each_resamples_slope_and_intercept_equal_statsmodels(stretch, shift):
    random = np.random.default_rng(0)
    odds = random.normal(0, 1.5, 80)
    labels, score = (random.random(80) < expit(odds)).astype(float), expit(stretch * odds + shift)
    weights = random.integers(0, 4, (5, 80))
    found = logistic_line(labels, score, weights)
    for draw, weight in enumerate(weights):
        slope, intercept = statsmodels(labels.repeat(weight), score.repeat(weight))
        assert found["slope"][draw] == pytest.approx(slope.params[1], rel=1e-5)
        assert found["intercept"][draw] == pytest.approx(intercept.params[0], abs=1e-5)


def test_the_intervals_are_near_those_of_a_cluster_robust_regression():
    scores = clustered(np.random.default_rng(0), 200, 1)
    found = calibration(scores)
    fits = statsmodels(scores.labels, scores.score, cov_type="cluster", cov_kwds={"groups": scores.patients})
    for name, fit in zip(("calibration_slope", "calibration_intercept"), fits, strict=True):
        assert found[name].value == pytest.approx(fit.params[-1])
        assert found[name].interval == pytest.approx(fit.conf_int()[-1], abs=0.04)


def test_numbers_get_a_straight_line():
    random = np.random.default_rng(0)
    score = random.normal(150, 20, 60)
    labels = 0.5 * score + random.normal(80, 5, 60)
    samples = pd.DataFrame({"patient": np.arange(60), "t": labels.astype(str)})
    found = calibration(Scores.of(Numeric(name="t"), samples, score[:, None]))
    assert found["calibration_slope"].value == pytest.approx(linregress(score, labels).slope)
    assert found["calibration_intercept"].value == pytest.approx(labels.mean() - score.mean())
    weight = random.integers(0, 4, 60)
    repeated = linregress(score.repeat(weight), labels.repeat(weight))
    assert straight_line(labels, score, weight[None])["slope"] == pytest.approx(repeated.slope)


@pytest.mark.parametrize(
    ("labels", "score", "reason"),
    [
        ([0, 0, 1, 1], [0, 0.2, 0.8, 1], "separate the classes fully"),
        ([1, 1, 0, 0], [0.1, 0.2, 0.8, 0.9], "separate the classes fully"),
        ([0, 1, 0, 1], [0.3] * 4, "all scores are equal"),
        ([1, 1, 1, 1], [0.1, 0.2, 0.8, 0.9], "no two embryos differ"),
        ([0, 1, 0, 1], [0.1, 0.2, 0.8, 0.9], "no interval: in many resamples"),
    ],
)
def test_a_slope_without_a_bound_says_so(labels, score, reason):
    slope = calibration(binary(labels, score, list("abcd")))["calibration_slope"]
    assert reason in slope.reason
    assert (slope.interval, slope.value is None) == (None, "no interval" not in reason)
