import numpy as np
import pytest
from sklearn import metrics as oracle

from embryo_dist.evaluation.metrics import baseline, difference, measure
from embryo_dist.targets.multiclass import Multiclass
from tests.evaluation.simulating import binary, clustered, tied

TITLES = Multiclass.titles


def scikit_learn(scores, weight=None):
    labels, predicted, classes = scores.labels.astype(int), scores.predictions, scores.target.width
    given = {"sample_weight": weight}
    two = classes == 2
    probabilities = scores.score if two else scores.outputs
    precision, sensitivity, f1, _ = oracle.precision_recall_fscore_support(
        labels, predicted, average="binary" if two else "macro", zero_division=0, **given
    )
    rests = [1] if two else range(classes)
    return {
        "auc": oracle.roc_auc_score(labels, probabilities, multi_class="ovr", **given),
        "accuracy": oracle.accuracy_score(labels, predicted, **given),
        "precision": precision,
        "sensitivity": sensitivity,
        "specificity": np.mean([oracle.recall_score(labels != c, predicted != c, **given) for c in rests]),
        "f1": f1,
        "brier": oracle.brier_score_loss(labels, probabilities, **given)
        if two
        else classes * oracle.mean_squared_error(np.eye(classes)[labels], probabilities, **given),
    }


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_scikit_learns(classes, seed):
    random = np.random.default_rng(seed)
    scores = tied(random, 60, classes)
    found = measure(scores)
    assert {name: found[name] for name in TITLES} == pytest.approx(scikit_learn(scores), abs=1e-12)
    assert found["confusion"] == oracle.confusion_matrix(scores.labels, scores.predictions).tolist()
    assert scores.metrics()["auc"] == found["auc"]

    weight = random.integers(0, 4, 60).astype(float)
    drawn = scores.target.metrics(scores, weight[None])
    assert {name: drawn[name][0] for name in TITLES} == pytest.approx(scikit_learn(scores, weight), abs=1e-12)


def test_auc_averages_over_the_classes_present():
    scores = tied(np.random.default_rng(0), 60, 3)
    scores = scores.take(scores.labels != 1)
    each = [oracle.roc_auc_score(scores.labels == c, scores.outputs[:, c]) for c in (0, 2)]
    assert scores.metrics()["auc"] == pytest.approx(np.mean(each))
    assert scores.take(scores.labels == 0).metrics()["auc"] is None
    assert scores.take(scores.labels == 1).metrics()["auc"] is None


def test_what_cannot_be_computed_has_a_reason():
    found = measure(binary([0, 0, 0], [0.1, 0.2, 0.3], list("abc")))
    assert (found["accuracy"], found["specificity"]) == (1, 1)
    assert found["reasons"] == {
        "auc": "all embryos are of one class",
        "precision": "no embryo is predicted yes",
        "sensitivity": "no embryo is labelled yes",
        "f1": "no embryo is labelled or predicted yes",
    }
    assert all(found[name] is None and found["intervals"][name] is None for name in found["reasons"])


def test_the_baseline_always_predicts_the_commonest_class():
    found = baseline(binary([0, 0, 0, 1], [0.9, 0.1, 0.2, 0.8], list("abcd")))
    assert {name: found[name] for name in TITLES} == pytest.approx({
        "auc": 0.5, "accuracy": 0.75, "precision": None, "sensitivity": 0, "specificity": 1, "f1": 0,
        "brier": 0.75 * 0.25,
    })  # fmt: skip
    assert (found["class"], found["reasons"]) == ("no", {"precision": "no embryo is predicted yes"})


def test_a_difference_is_paired():
    scores = clustered(np.random.default_rng(0), 60, 1.5)
    assert difference(scores, scores)["intervals"]["auc"] == [0, 0]
    better = binary(scores.labels, scores.score * 0.95 + 0.05 * scores.labels, scores.patients)
    # Their own intervals overlap almost wholly, and yet the gain is certain.
    assert measure(better)["intervals"]["auc"][0] < measure(scores)["auc"]
    assert difference(better, scores)["intervals"]["auc"][0] > 0
