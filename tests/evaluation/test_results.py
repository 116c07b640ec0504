import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.results import assess
from tests.evaluation.simulating import binary, clustered


def assessed(scores, **options):
    return assess(scores, scores.samples, ReportOptions(**options))


@pytest.mark.parametrize(("sign", "order"), [(1, "higher is better"), (-1, "lower is better")])
def test_a_clinics_score_is_compared_on_the_embryos_that_have_it(sign, order):
    random = np.random.default_rng(0)
    scores = clustered(random, 60, 1)
    vendor, known = (
        (3 * scores.labels + random.normal(size=len(scores))).round(1),
        random.random(len(scores)) < 0.7,
    )
    scores.samples["vendor"] = np.where(known, (sign * vendor).astype(str), "")
    found = assessed(scores, against=("vendor",))["against"]["vendor"]
    ours, theirs = (roc_auc_score(scores.labels[known], each[known]) for each in (scores.score, vendor))
    assert (found["embryos"], found["order"]) == (known.sum(), order)
    assert [found[side]["auc"] for side in ("model", "column", "difference")] == pytest.approx(
        [ours, theirs, ours - theirs]
    )
    assert found["difference"]["intervals"]["auc"][1] < 0


def test_subgroups_are_measured_apart_and_small_ones_marked():
    scores = clustered(np.random.default_rng(0), 60, 1)
    scores.samples["clinic"] = np.where(scores.patients < 3, "north", "south")
    found = assessed(scores, subgroups=("clinic",))["subgroups"]["clinic"]
    south = scores.take(scores.patients >= 3)
    assert found["south"]["auc"] == pytest.approx(roc_auc_score(south.labels, south.score))
    assert {name: group["small"] for name, group in found.items()} == {"north": True, "south": False}


def test_calibration_figures_equal_scikit_learns():
    random = np.random.default_rng(0)
    score = random.random(200)
    scores = binary(random.random(200) < score**2, score, np.arange(200))
    found = assessed(scores)
    observed, mean_scores = calibration_curve(scores.labels, score, n_bins=10, strategy="quantile")
    assert [each["observed"] for each in found["reliability"]] == pytest.approx(observed)
    assert [each["score"] for each in found["reliability"]] == pytest.approx(mean_scores)
    for each in found["reliability"]:
        exact = binomtest(round(each["observed"] * 20), 20).proportion_ci()
        assert each["interval"] == pytest.approx(exact, abs=0.04)
    paired = ttest_rel(score, scores.labels).confidence_interval()
    assert found["overestimate"] == pytest.approx(score.mean() - scores.labels.mean())
    assert found["intervals"]["overestimate"] == pytest.approx(paired, abs=0.005)


def test_tiles_are_averaged_to_their_slide():
    slides = [*"aaabbbccd", ""]
    scores = binary(
        [1, 1, 0, 0, 0, 0, 1, 1, 0, 1], [0.9, 0.4, 0.5, 0.1, 0.7, 0.1, 0.3, 0.5, 0.2, 1], slides, slide=slides
    )
    found = assessed(scores, aggregate="slide")["aggregate"]
    assert (found["embryos"], found["mixed"], found["left_out"]) == (4, 1, 1)
    assert found["confusion"] == [[2, 0], [1, 1]]
    assert found["brier"] == pytest.approx(np.mean(np.square([0.4, 0.3, 0.6, 0.2])))
