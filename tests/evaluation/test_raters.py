import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score, mean_absolute_error
from statsmodels.stats.inter_rater import cohens_kappa

from embryo_dist.errors import UserError
from embryo_dist.evaluation.raters import rater_agreement, read_ratings
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.numeric import Numeric
from embryo_dist.targets.ordinal import Ordinal
from embryo_dist.targets.scores import Scores

GARDNER = [
    Ordinal(name=name, gardner="gardner", classes=tuple(grades))
    for name, grades in (("expansion", "234"), ("icm", "cba"), ("te", "cba"))
]


def agreed(target, outputs, **columns):
    samples = pd.DataFrame({"patient": np.arange(len(outputs)), **columns})
    scores = Scores.of(target, samples, outputs)
    (ratings,) = read_ratings(samples, [target], list(columns)[1:])
    return rater_agreement(scores, ratings), scores


@pytest.mark.parametrize(("kind", "weights"), [(Ordinal, "quadratic"), (Multiclass, None)])
def test_kappa_equals_scikit_learns_on_the_embryos_that_both_graded(kind, weights):
    random, grades = np.random.default_rng(0), np.array(list("dcba"))
    truth = random.integers(0, 4, 400)
    places = {name: (truth + random.integers(-1, 2, 400)).clip(0, 3) for name in ("t", "one", "two", "model")}
    given = {name: random.random(400) < (1 if name == "model" else 0.8) for name in places}
    cells = {name: np.where(given[name], grades[places[name]], "") for name in ("t", "one", "two")}
    found, _ = agreed(kind(name="t", classes=tuple(grades)), np.eye(4)[places["model"]], **cells)
    for pair, names in [
        (found["model"]["two"], ("model", "two")),
        (found["label"]["one"], ("t", "one")),
        (found["between"]["one and two"], ("one", "two")),
    ]:
        first, second = (places[name][given[names[0]] & given[names[1]]] for name in names)
        assert pair["kappa"] == pytest.approx(cohen_kappa_score(first, second, weights=weights))
        assert (pair["embryos"], pair["agreement"]) == (len(first), pytest.approx(np.mean(first == second)))
        normal = cohens_kappa(pd.crosstab(first, second).to_numpy(), wt=weights)
        assert pair["intervals"]["kappa"] == pytest.approx([normal.kappa_low, normal.kappa_upp], abs=0.015)


def test_a_grade_that_only_a_rater_gave_widens_the_scale():
    target, labels, theirs = Ordinal(name="t", classes=tuple("cba")), [*"cbaab"], [*"dcaba"]
    found, _ = agreed(target, np.eye(3)[[0, 1, 2, 2, 1]], t=labels, one=theirs)
    expected = cohen_kappa_score(labels, theirs, labels=[*"dcba"], weights="quadratic")
    assert [found[side]["one"]["kappa"] for side in ("model", "label")] == pytest.approx([expected] * 2)


def test_numbers_agree_by_lins_coefficient():
    ours, theirs = np.random.default_rng(0).multivariate_normal([5, 6], [[2, 1], [1, 2]], 50).T
    found, _ = agreed(Numeric(name="t"), ours[:, None], t=ours.astype(str), one=theirs.astype(str), none="")
    lin = 2 * np.cov(ours, theirs, ddof=0)[0, 1] / (ours.var() + theirs.var() + (ours - theirs).mean() ** 2)
    assert found["model"]["one"]["kappa"] == pytest.approx(lin)
    assert found["model"]["one"]["mae"] == pytest.approx(mean_absolute_error(ours, theirs))
    assert found["model"]["none"]["reasons"]["kappa"] == "no embryo has both values"


def test_gardner_grades_part_and_other_columns_name_their_task():
    samples = pd.DataFrame({"one": ["4ab", "3ca", "2", ""], "two": [*"abc", ""]})
    expansion, icm, te = (each.raters for each in read_ratings(samples, GARDNER, ["One", "TE=two"]))
    assert expansion.fillna(-1).to_dict("list") == {"one": [2, 1, 0, -1]}
    assert icm.fillna(-1).to_dict("list") == {"one": [2, 0, -1, -1]}
    assert te.fillna(-1).to_dict("list") == {"one": [1, 2, -1, -1], "two": [2, 1, 0, -1]}
    assert read_ratings(samples, GARDNER, ["icm=one"])[::2] == [None, None]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("two", "say which one two rates, as in --raters expansion=two"),
        ("tee=two", "names no task.*did you mean te"),
        ("te=twoo", "no column twoo"),
        ("expansion=two", r"two gave a, which is not on the scale of expansion \(2, 3, 4\)"),
    ],
)
def test_unclear_raters_are_refused(wanted, message):
    with pytest.raises(UserError, match=message):
        read_ratings(pd.DataFrame({"two": [*"abc"]}), GARDNER, [wanted])
