"""On random labels, out-of-fold intervals cover chance. `benchmarks.chance` tries many more seeds."""

from dataclasses import replace

import pytest

from benchmarks.chance import TARGETS, coverage, out_of_fold
from embryo_dist.evaluation.metrics import metric_draws


def test_several_folds_have_twice_the_variance_of_one():
    scores = out_of_fold("binary", seed=0, patients=200, folds=3, clinics=False)
    one = replace(scores, samples=scores.samples.assign(fold_=0))
    assert metric_draws(scores)["auc"].var() / metric_draws(one)["auc"].var() == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("kind", TARGETS)
def test_the_intervals_cover_chance(kind):
    found = coverage(kind, seeds=12, folds=3)
    assert found["covered"].min() >= 11 / 12
    assert found["mean"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)


def test_clinics_that_differ_pull_the_pooled_figure_down_and_not_that_within_folds():
    found = coverage("numeric", seeds=12, folds=3, clinics=True)
    assert found.at["pooled", "mean"] < 0.42
    assert found.at["within", "mean"] == pytest.approx(0.5, abs=0.04)
    assert found.at["within", "covered"] >= 10 / 12
