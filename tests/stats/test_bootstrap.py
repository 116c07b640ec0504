import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest

from embryo_dist.evaluation.metrics import difference, measure
from embryo_dist.stats import bootstrap
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.scores import Scores
from tests.evaluation.simulating import binary, clustered

TITLES = Binary.titles


def covered(blocks, truth):
    return {
        name: np.mean([low <= truth[name] <= high for low, high in (b["intervals"][name] for b in blocks)])
        for name in TITLES
    }


@pytest.mark.parametrize(
    ("patients", "separation"),
    [(40, 1.5), pytest.param(100, 1.5, marks=pytest.mark.slow), pytest.param(100, 3, marks=pytest.mark.slow)],
)
def test_intervals_cover_the_truth(patients, separation):
    random = np.random.default_rng(0)
    truth = clustered(random, 300_000, separation).metrics()
    coverage = covered([measure(clustered(random, patients, separation)) for _ in range(600)], truth)
    print(coverage)
    assert all(0.92 <= share <= 0.98 for share in coverage.values()), coverage


@pytest.mark.slow
def test_intervals_of_differences_cover_the_truth():
    random = np.random.default_rng(0)

    def pair(patients):
        first = clustered(random, patients, 1.5)
        blurred = expit(logit(first.score) + random.normal(0, 0.7, len(first)))
        return first, binary(first.labels, blurred, first.patients)

    first, second = map(Scores.metrics, pair(300_000))
    truth = {name: first[name] - second[name] for name in TITLES}
    coverage = covered([difference(*pair(100)) for _ in range(600)], truth)
    print(coverage)
    assert all(0.92 <= share <= 0.98 for share in coverage.values()), coverage


def test_copies_of_an_embryo_within_a_patient_add_no_certainty():
    scores = clustered(np.random.default_rng(0), 40, 1.5)
    once, tenfold = measure(scores), measure(scores.take(np.repeat(np.arange(len(scores)), 10)))
    for name in TITLES:
        assert tenfold["intervals"][name] == pytest.approx(once["intervals"][name], abs=0.01)


def test_an_interval_is_never_narrower_than_for_independent_embryos():
    scores = binary(np.ones(40), np.arange(40) % 4 > 0, np.arange(40) // 5)
    assert measure(scores)["intervals"]["accuracy"] == pytest.approx(binomtest(30, 40).proportion_ci())


@pytest.mark.parametrize("right", [150, 190, 200])
def test_independent_embryos_get_the_binomial_interval(right):
    scores = binary(np.ones(200), np.arange(200) < right, np.arange(200))
    binomial = binomtest(right, 200).proportion_ci()
    assert measure(scores)["intervals"]["accuracy"] == pytest.approx(binomial, abs=0.003)


def test_resamples_do_not_depend_on_how_many_fit_in_memory(monkeypatch):
    def draws():
        return bootstrap.resample(list("abcdeab"), lambda weights: {"sum": weights @ np.arange(7)})["sum"]

    whole = draws()
    monkeypatch.setattr(bootstrap, "WEIGHTS_AT_ONCE", 100)
    assert np.array_equal(draws(), whole)
    assert (len(whole), whole[0]) == (bootstrap.RESAMPLES + 1, 21)
