import itertools

import numpy as np
import pytest
from scipy.stats import friedmanchisquare

from embryo_dist.evaluation.ranking import agreement, kendalls_w, ranking
from tests.evaluation.simulating import binary


@pytest.mark.parametrize("seed", range(4))
def test_ranking_equals_a_count_of_pairs(seed):
    random = np.random.default_rng(seed)
    labels, score = random.integers(0, 2, 80), random.integers(0, 5, 80) / 4
    patient, cycle = random.integers(0, 10, 80), random.choice(["1", "2"], 80)
    pairs, tops, chances = [], [], []
    for who, which in itertools.product(range(10), "12"):
        among = (patient == who) & (cycle == which)
        if len(set(labels[among])) == 2:
            good, poor = score[among & (labels == 1)], score[among & (labels == 0)]
            pairs += [(a > b) + (a == b) / 2 for a in good for b in poor]
            tops.append(labels[among & (score == score[among].max())].mean())
            chances.append(labels[among].mean())
    found = ranking(binary(labels, score, patient, cycle=cycle))
    assert (found["cycles"], found["by"]) == (len(tops), "cycle")
    assert [found["concordance"], found["top_positive"], found["top_positive_by_chance"]] == pytest.approx(
        [np.mean(pairs), np.mean(tops), np.mean(chances)]
    )


def test_cycles_without_a_choice_give_a_reason():
    found = ranking(binary([1, 1, 0], [0.2, 0.9, 0.4], list("aab")))
    assert (found["concordance"], found["cycles"], found["by"]) == (None, 0, "patient")
    assert "no cycle has embryos with different" in found["reasons"]["concordance"]


def test_kendalls_w_equals_friedmans_statistic_scaled():
    scores = np.random.default_rng(0).integers(0, 5, (6, 9))
    assert kendalls_w(scores) == pytest.approx(friedmanchisquare(*scores.T).statistic / (6 * 8))


def test_runs_can_agree_overall_and_not_within_a_patient():
    patients, level = np.repeat(np.arange(20), 2), np.repeat(np.linspace(0.1, 0.9, 20), 2)
    runs = [binary(np.zeros(40), level + sign * np.tile([0, 0.001], 20), patients) for sign in (1, -1)]
    found = agreement(runs)
    assert found["overall"] > 0.99
    assert (found["within_cycles"], found["cycles"]) == (0, 20)
