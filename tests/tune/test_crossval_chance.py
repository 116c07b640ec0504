"""On random labels, out-of-fold intervals cover chance. `benchmarks.chance` tries many more seeds."""

import pytest

from benchmarks.chance import TARGETS, coverage


@pytest.mark.parametrize("kind", TARGETS)
def test_the_intervals_cover_chance(kind):
    found = coverage(kind, seeds=12, folds=3)
    assert found["covered"].min() >= 10 / 12
    assert found["mean"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)


def test_clinics_that_differ_pull_the_pooled_figure_down_and_not_that_within_folds():
    found = coverage("numeric", seeds=12, folds=3, clinics=True)
    assert found.at["pooled", "mean"] < 0.42
    assert found.at["within", "mean"] == pytest.approx(0.5, abs=0.04)
    assert found.at["within", "covered"] >= 10 / 12
