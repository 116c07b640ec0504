import shutil

import numpy as np
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

from embryo_dist import EvaluateConfig, UserError, evaluate
from embryo_dist.cli import main
from embryo_dist.data.folds import deal
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.evaluation.checks import matching_task
from embryo_dist.inference.ensemble import open_models
from embryo_dist.reports.inputs import encode_rows
from embryo_dist.runs import find_models
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import mean_scores
from tests import packing
from tests.browser import open_page
from tests.reports.studies import study


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return study(tmp_path_factory.mktemp("site"), prefix="site", seed=1, shift=0.8, count=200)


@pytest.fixture(scope="module")
def recalibrated(trained, site, tmp_path_factory):
    out = tmp_path_factory.mktemp("recalibrated")
    return out, on(trained("binary").folder, site, out=out, recalibrate=True)


def on(model, data, **options):
    return evaluate(EvaluateConfig(runs=[model], data=data, **options))


def scored(model, shards):
    """What the saved model, or ensemble, makes of every embryo: the scores of each target."""
    models = open_models(find_models(model), "cpu")
    task, _ = matching_task(models[0].card, open_shards(shards))
    pairs = zip(models, encode_rows(models, task, "all"), strict=True)
    each = [one.scores(features, task.shards.samples) for one, features in pairs]
    return [mean_scores(members) for members in zip(*each, strict=True)]


def platt(odds, labels):
    """scikit-learn's logistic regression on Platt's smoothed targets."""
    yes, no = labels.sum(), len(labels) - labels.sum()
    soft = np.where(labels, (yes + 1) / (yes + 2), 1 / (no + 2))
    return LogisticRegression(C=np.inf, tol=1e-10).fit(
        np.r_[odds, odds], np.repeat([1, 0], len(labels)), np.r_[soft, 1 - soft]
    )


def test_the_model_is_fitted_on_all_and_no_one_is_scored_by_her_own_fit(trained, site, recalibrated):
    (before,), (after,) = scored(trained("binary").folder, site), scored(recalibrated[0], site)
    odds, labels, samples = logit(before.score)[:, None], before.labels, before.samples
    assert after.score == pytest.approx(platt(odds, labels).predict_proba(odds)[:, 1], abs=1e-3)
    assert 0.9 <= recall_score(labels, after.predictions) < 0.9 + 1 / labels.sum()
    for score in after.ablations.values():
        assert score.mean() == pytest.approx(labels.mean(), abs=0.01)

    reported = read_table(recalibrated[0] / "predictions.csv")["score"].to_numpy(float)
    folds = deal(samples, samples["patient"], ["viability"], 5)
    assert folds.groupby(samples["patient"]).nunique().max() == 1
    for held in (folds.to_numpy() == fold for fold in range(5)):
        expected = platt(odds[~held], labels[~held]).predict_proba(odds[held])[:, 1]
        assert reported[held] == pytest.approx(expected, abs=1e-3)


def test_the_page_shows_before_and_after(recalibrated):
    out, results = recalibrated
    before, after, text = (
        results["recalibration"]["before"],
        results["test"],
        open_page(out / "report.html").text,
    )
    assert before["intervals"]["calibration_intercept"][1] < -0.5
    assert abs(after["calibration_intercept"]) < 0.1
    assert results["recalibration"]["after_minus_before"]["intervals"]["brier"][1] < 0
    assert all(f"{each['calibration_intercept']:z.3f}" in text for each in (before, after))
    assert "all new to the model" not in text


@pytest.mark.parametrize("kind", ["multiclass", "numeric", "several", "folds"])
def test_any_model_is_recalibrated_and_none_is_changed(trained, site, kind, tmp_path):
    original = trained(kind).folder
    files = {path: path.read_bytes() for path in original.rglob("*") if path.is_file()}
    on(original, site, out=tmp_path, recalibrate=True, sensitivity=0.75 if kind == "folds" else None)
    assert {path: path.read_bytes() for path in original.rglob("*") if path.is_file()} == files
    assert len(find_models(tmp_path)) == (3 if kind == "folds" else 1)
    for before, after in zip(scored(original, site), scored(tmp_path, site), strict=True):
        before, after = before.labelled(), after.labelled()
        errors = [abs((each.score - each.observed).mean()) for each in (before, after)]
        assert errors[1] < errors[0] / (1 if after.target.kind == "transfer" else 5)
    if kind == "folds":
        assert 0.75 <= recall_score(after.labels, after.predictions) < 0.75 + 1 / after.labels.sum()
    with pytest.raises(UserError, match="was recalibrated on these shards"):
        on(tmp_path, site)


def test_the_record_knows_the_site_and_the_training_patients_under_other_ids(
    recalibrated, site, study_shards, tmp_path
):
    fresh = study(tmp_path / "fresh", prefix="fresh", seed=2, count=24)
    parts = [(open_shards(fresh), 24), (open_shards(site), 8), (open_shards(study_shards), 4)]
    pixels = np.concatenate([shards.read(np.arange(count)) for shards, count in parts])
    samples = parts[1][0].samples[:36][["split", "viability", "age", "clinic"]]
    samples = samples.assign(embryo=[f"x{n}" for n in range(36)], patient=[f"y{n // 4}" for n in range(36)])
    results = on(recalibrated[0], packing.pack(tmp_path / "mixed", pixels, samples), out=tmp_path / "out")
    assert (results["test"]["embryos"], sum(results["left_out"]["seen"].values())) == (24, 12)
    assert UNCHECKED not in results["notes"]


def test_a_file_alone_knows_its_site_and_says_what_it_cannot_know(recalibrated, site, tmp_path):
    alone = shutil.copy(recalibrated[0] / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match="already seen"):
        on(alone, site)
    other = study(tmp_path / "other", prefix="other", seed=2, count=120)
    assert UNCHECKED in on(alone, other, recalibrate=True, out=tmp_path / "again")["notes"]
    for seen in (site, other):
        with pytest.raises(UserError, match="already seen"):
            on(tmp_path / "again", seen)


def test_what_would_spoil_a_model_is_refused(trained, recalibrated, site, tmp_path):
    run, small = trained("binary").folder, study(tmp_path / "small", prefix="small", seed=2, count=16)
    for model, data, options, message in [
        (run, site, {"out": run}, "holds a run"),
        (run, site, {"out": recalibrated[0], "sensitivity": 0.5}, "recalibrated model of other options"),
        (
            recalibrated[0],
            study(tmp_path / "b", prefix="b", seed=3),
            {"out": recalibrated[0]},
            "write over it",
        ),
        (run, small, {"out": tmp_path / "out"}, "too little to recalibrate on.*fewer than 10"),
        (trained("numeric").folder, site, {"sensitivity": 0.9}, "no task has two"),
    ]:
        with pytest.raises(UserError, match=message):
            on(model, data, recalibrate=True, **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="holds a recalibrated model"):
        on(run, site, out=recalibrated[0])
    with pytest.raises(UserError, match="add --recalibrate"):
        on(run, site, sensitivity=0.9)


def test_the_new_folder_exports_with_its_own_threshold(recalibrated, tmp_path):
    out, results = recalibrated
    assert main(["export", str(out), "--out", str(tmp_path)]) == 0
    assert f'"threshold": {results["threshold"]}' in (tmp_path / "model.json").read_text()
