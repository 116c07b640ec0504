import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from embryo_dist.tune.pages.statistics import Resampled, lead
from tests.evaluation.simulating import binary

LABELS = np.arange(120) % 2
SAMPLES = pd.DataFrame({"embryo": np.arange(120), "patient": np.arange(120) // 3})


def scored(score, samples=SAMPLES):
    return Resampled([binary(LABELS, score, samples["patient"], embryo=samples["embryo"])])


def model(random, skill):
    return scored(stats.norm.cdf(skill * (LABELS - 0.5) + random.normal(size=len(LABELS))))


def test_equal_models_seldom_lead_and_a_better_one_does():
    random = np.random.default_rng(0)
    intervals = [lead([(model(random, 1), model(random, 1))], "auc").interval for _ in range(40)]
    assert sum(low > 0 or high < 0 for low, high in intervals) <= 4
    better, worse = model(random, 3), model(random, 0.5)
    found = lead([(better, worse)], "auc")
    oracle = [roc_auc_score(LABELS, each.scores.score) for each in (better, worse)]
    assert found.value == pytest.approx(oracle[0] - oracle[1])
    assert found.interval[0] > 0


def test_with_no_luck_of_patients_the_interval_is_students_over_seeds():
    right, wrong = scored(LABELS.astype(float)), scored(1.0 - LABELS)
    found = lead([(right, wrong), (right, right), (right, wrong), (wrong, right)] * 3, "accuracy")
    assert found.interval == pytest.approx(
        tuple(stats.ttest_1samp([1, 0, 1, -1] * 3, 0).confidence_interval())
    )
    assert lead([(right, wrong), (wrong, right)], "accuracy").interval == (-1, 1)  # No difference is larger.


def test_runs_on_different_embryos_are_not_paired():
    score = LABELS.astype(float)
    found = lead([(scored(score), scored(score, SAMPLES.assign(embryo=SAMPLES["embryo"] + 1)))], "auc")
    assert (found.value, found.reason) == (None, "they were scored on different embryos or labels")
