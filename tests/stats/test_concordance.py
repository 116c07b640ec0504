import tracemalloc

import numpy as np
import pytest
from scipy.stats import kendalltau, somersd
from sklearn.metrics import cohen_kappa_score

from embryo_dist.stats.concordance import concordance, pairs_within, quadratic_kappa


def tied(seed):
    random = np.random.default_rng(seed)
    count = random.integers(8, 60)
    labels = random.permutation(np.arange(count) % random.choice([2, 3, 5, 8, 9, 60])) * 0.37 - 1
    score = (labels + random.normal(0, 1, count)).round(seed % 2)
    return (
        labels,
        score,
        np.r_[np.ones((1, count)), random.integers(0, 4, (2, count)), random.random((1, count))],
    )


def pair_loop(labels, score, weights):
    wins = pairs = 0.0
    for i, j in np.ndindex(len(labels), len(labels)):
        if labels[i] > labels[j]:
            pairs += weights[i] * weights[j]
            wins += weights[i] * weights[j] * (0.5 if score[i] == score[j] else score[i] > score[j])
    return wins, pairs


@pytest.mark.parametrize("seed", range(20))
def test_concordance_equals_a_loop_over_pairs_and_somers_d(seed):
    labels, score, weights = tied(seed)
    found = concordance(labels, score, weights)
    assert found == pytest.approx([np.divide(*pair_loop(labels, score, row)) for row in weights], abs=1e-12)
    assert found[0] == pytest.approx((somersd(labels, score).statistic + 1) / 2, abs=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_pairs_within_groups_equal_the_loop(seed):
    labels, score, weights = tied(seed)
    groups = weights[1].astype(int)
    wins, pairs = pairs_within(groups, labels, score)
    for inside in (groups == group for group in set(groups)):
        assert (wins[inside].sum(), pairs[inside].sum()) == pair_loop(labels, score, inside * 1.0)


def test_a_hundred_thousand_distinct_numbers_need_no_list_of_pairs():
    random = np.random.default_rng(0)
    labels = random.normal(size=100_000)
    score = labels + random.normal(size=len(labels))
    tracemalloc.start()
    [found] = concordance(labels, score, np.ones((1, len(labels))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx((kendalltau(labels, score).statistic + 1) / 2, abs=1e-12)
    assert peak < 30 * labels.nbytes


@pytest.mark.parametrize("seed", range(10))
def test_kappa_equals_scikit_learns(seed):
    random = np.random.default_rng(seed)
    first = random.choice([0, 1, 2, 5], 40)  # Some grades are absent.
    second, weights = (first + random.integers(-2, 3, 40)).clip(0, 5), random.integers(0, 4, (3, 40))
    expected = [
        cohen_kappa_score(first, second, labels=range(6), weights="quadratic", sample_weight=row)
        for row in weights
    ]
    assert quadratic_kappa(first, second, weights) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 1e9)])
def test_kappa_of_numbers_is_lins_coefficient_in_any_unit(unit, origin):
    first, noise = np.random.default_rng(0).normal(size=(2, 50))
    second = 0.7 * first + noise + 0.3
    lin = (
        2 * np.cov(first, second, ddof=0)[0, 1] / (first.var() + second.var() + (first - second).mean() ** 2)
    )
    found = quadratic_kappa(first * unit + origin, second * unit + origin, np.ones((1, 50)))
    assert found == pytest.approx([lin], abs=1e-6)
