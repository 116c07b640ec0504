import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from embryo_dist.comparison.findings import sensitivity_findings
from embryo_dist.comparison.sensitivity import by_patient, change, holm, signed_rank, summarise


def table(differences, patients=None):
    """sensitivity.csv for these differences by (perturbation, strength)."""
    changes = pd.concat(
        pd.DataFrame({"change_a": 0.5 + np.asarray(own), "change_b": 0.5}).assign(
            perturbation=name, strength=strength, patient=patients or range(len(own))
        )
        for (name, strength), own in differences.items()
    )
    return summarise(by_patient(changes))


@pytest.mark.parametrize("count", [6, 20, 200])
def test_the_test_equals_scipys_on_the_paired_changes(count):
    differences = np.random.default_rng(count).normal(0.02, 0.1, count)
    (row,) = table({("hue", 1): differences}).itertuples()
    oracle = scipy.stats.wilcoxon(0.5 + differences, np.full(count, 0.5))
    assert (row.p_value, row.median_difference) == pytest.approx((oracle.pvalue, np.median(differences)))
    positive_ranks = scipy.stats.wilcoxon(differences, alternative="greater").statistic
    assert row.effect_size == pytest.approx(4 * positive_ranks / (count * (count + 1)) - 1)


def test_the_interval_covers_the_true_median():
    draws = np.random.default_rng(0).exponential(size=(400, 17)) - np.log(2)
    covered = [found["low"] <= 0 <= found["high"] for found in map(signed_rank, draws)]
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_patient_counts_once_however_many_images_they_have():
    (row,) = table({("hue", 1): [0.2] * 50 + [-0.1, -0.3]}, ["a"] * 50 + ["b", "c"]).itertuples()
    assert (row.patients, row.median_difference) == pytest.approx((3, -0.1))
    assert row.p_value > 0.5 and np.isnan(row.low)


def test_rounding_is_no_difference():
    (row,) = table({("hue", 1): [1e-8] * 30}).itertuples()
    assert (row.median_difference, row.p_value, row.effect_size) == (0, 1, 0)


def test_holm():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005, 0.9])) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm(np.array([0.6, 0.7])).tolist() == [1, 1]


def test_the_change_is_that_of_the_score_whichever_class_is_positive():
    before, after = torch.tensor([[0.2, 0.8]]).log(), torch.tensor([[0.5, 0.5]]).log()
    assert change(before, after).item() == pytest.approx(0.3)
    assert change(before.flip(1), after.flip(1)).item() == pytest.approx(0.3)


def test_findings_follow_the_sign_at_each_strength():
    rising = np.linspace(0.1, 0.2, 20)
    both = table({("texture", 5): rising, ("texture", 15): -rising, ("hue", 1): rising - 0.15})
    first, second, third = sensitivity_findings(both)
    assert first.startswith("Texture: B is more sensitive than A") and "At 15," in first
    assert second.startswith("Texture: A is more sensitive than B") and "At 5," in second
    assert third == "Hue: no difference is shown at any strength."


@pytest.mark.parametrize(("patients", "hopeless"), [(9, True), (10, False)])
def test_findings_say_when_no_test_could_succeed(patients, hopeless):
    tests = table({("shape", strength): np.linspace(0.1, 0.2, patients) for strength in range(15)})
    assert (tests["p_holm"] >= 0.05).all() == hopeless
    assert ("takes 10 patients" in sensitivity_findings(tests)[-1]) == hopeless
