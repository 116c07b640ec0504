import shutil
from dataclasses import replace

import pytest
from sklearn.metrics import roc_auc_score

from embryo_dist import EvaluateConfig, TrainConfig, UserError, evaluate, train
from embryo_dist.cli import main
from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.evaluation.checks import check_report_options
from embryo_dist.models.saved import load_model, save_model
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from tests.browser import Page, open_page
from tests.evaluation.finishing import clinic, finish


@pytest.fixture
def run(finished, tmp_path):
    return Run(shutil.copytree(finished[0].folder, tmp_path / "run"))


def on(run, data, **options):
    return evaluate(EvaluateConfig(runs=[run.folder], data=data, **options))


def test_its_own_shards_give_the_same_results_again(run):
    before = run.results()
    run.report_file.unlink()
    assert main(["evaluate", str(run.folder)]) == 0
    assert run.results() == before | {"runs": [str(run.folder)]}
    assert "Against grade" in Page(run.report_file.read_text()).text


def test_a_trained_fold_is_reported_again_as_train_reported_it(tmp_path):
    shards = clinic(tmp_path / "s", count=60, viability=["a", "b", "c"] * 20)
    quick = {"backbone": "cbr-tiny", "unfreeze": 0, "devices": 1, "wandb": "disabled"}
    run = Run(tmp_path / "r")
    results = train(TrainConfig(data=shards, out=run.folder, folds=3, fold=1, **quick))
    page = run.report_file.read_text()
    assert results["val"]["embryos"] < 20
    assert evaluate(EvaluateConfig(runs=[run.folder])) == results
    assert Page(run.report_file.read_text()).text == Page(page).text


def test_another_clinic_is_reported_whole_and_elsewhere(run, tmp_path):
    files = (run.results_file, run.report_file, run.predictions_file, run.model_file)
    before = [path.read_bytes() for path in files]
    away = clinic(tmp_path / "away", prefix="away", count=24, seed=1, hpi=115.0)
    results = on(run, away)
    (there,) = map(Run, (run.folder / "evaluations").iterdir())
    table = read_table(there.predictions_file)
    assert there.results() == results
    assert (len(table), results["split"], "val" in results) == (24, "all", False)
    assert results["test"]["auc"] == pytest.approx(
        roc_auc_score(table["label"], table["score"].astype(float))
    )
    assert "made with hpi 115" in Page(there.report_file.read_text()).text
    for out, data in [(run.folder, away), (there.folder, None)]:
        with pytest.raises(UserError, match="choose another --out"):
            on(run, data, out=out)
    assert [path.read_bytes() for path in files] == before


@pytest.mark.parametrize("name", ["predictions.csv", "report.html", "results.json"])
def test_a_report_replaces_no_file_of_the_users(run, tmp_path, name):
    on(run, None, out=tmp_path / "earlier")
    for out in (tmp_path, tmp_path / "earlier"):
        (out / name).write_text("embryo,rank,score,prediction,reason\n")
        with pytest.raises(UserError, match=f"{name} exists, and .* did not make it"):
            evaluate(EvaluateConfig(runs=[run.folder], out=out))
        assert (out / name).read_text() == "embryo,rank,score,prediction,reason\n"


@pytest.mark.parametrize("patient", ["p0", "p12", "elder", "P0", "p00"])
def test_a_patient_from_training_validation_or_an_ancestor_is_refused(run, tmp_path, patient):
    away = clinic(tmp_path / "away", prefix="away", count=12, patient=[*"abcdefghijk", patient])
    with pytest.raises(UserError, match=r"already seen 1 of the 4 patients.*--unrelated-ids"):
        on(run, away)
    assert not (run.folder / "evaluations").exists()


def test_coinciding_ids_can_be_declared(run, tmp_path):
    results = on(run, clinic(tmp_path / "away", count=12, seed=1), unrelated_ids=True)
    assert results["test"]["embryos"] == 12
    assert results["notes"] == ["3 patient ids match ones seen in training, and were declared unrelated."]


def test_no_declaration_opens_a_runs_own_training_split(run, home):
    with pytest.raises(UserError, match="leave out --split all"):
        on(run, home, unrelated_ids=True, split="all")


def test_extended_shards_are_reported_on_their_test_split(run, tmp_path):
    grown = clinic(tmp_path / "grown", count=12, patient=["p0"] * 4 + list("abcdefgh"))
    assert on(run, grown)["test"]["embryos"] == 4
    with pytest.raises(UserError, match="already seen"):
        on(run, grown, split="all")


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({"size": 24}, "takes 16 px in 3 planes, and these shards hold 24 px"),
        ({"viability": "so-so"}, "class so-so"),
    ],
)
def test_shards_that_the_model_cannot_read_are_refused(run, tmp_path, made, message):
    with pytest.raises(UserError, match=message):
        on(run, clinic(tmp_path / "away", prefix="away", count=6, **made))


def test_shards_of_another_day_are_refused(run, tmp_path):
    model = load_model(run.model_file)
    model.card = replace(model.card, hpi=115)
    save_model(model, run.model_file)
    with pytest.raises(UserError, match="reads embryos at 115 hpi"):
        on(run, clinic(tmp_path / "away", prefix="away", count=6, hpi=90.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subgroups": ["sight"]}, "did you mean site"),
        ({"against": ["site"]}, "give its order"),
        ({"aggregate": "site"}, "spans several patients"),
    ],
)
def test_bad_columns_are_refused(home, options, message):
    with pytest.raises(UserError, match=message):
        check_report_options(open_shards(home), ReportOptions(**options))


def test_shards_that_have_moved_are_asked_for(run, home, tmp_path):
    run.config_file.write_text(run.config_file.read_text().replace(str(home), str(tmp_path / "gone")))
    with pytest.raises(UserError, match="is gone: name the shards with --data"):
        on(run, None)


def test_runs_side_by_side(finished, tmp_path, capsys):
    config = EvaluateConfig(runs=[run.folder for run in finished], out=tmp_path, aggregate="patient")
    results = evaluate(config)
    first, second = (run.results()["test"] for run in finished)
    assert results["test"]["first"]["intervals"]["auc"] == pytest.approx(first["intervals"]["auc"])
    assert results["differences"]["second minus first"]["auc"] == pytest.approx(second["auc"] - first["auc"])
    assert 0.8 < results["agreement"]["within_cycles"] <= 1
    assert read_table(tmp_path / "predictions.csv")["run"].value_counts().to_dict() == {
        "first": 36,
        "second": 36,
    }
    assert "second minus first" in open_page(tmp_path / "report.html").text
    assert f"AUC          {second['auc'] - first['auc']:+.3f}" in capsys.readouterr().out
    assert evaluate(config) == results


def test_days_are_paired_on_the_embryos_that_both_have(tmp_path):
    embryos = [f"e{n // 2}" for n in range(35)] + ["late"]
    shards = clinic(
        tmp_path / "s",
        count=36,
        embryo=embryos,
        hpi=[90.0, 115.0] * 18,
        viability=["no", "no", "yes", "yes"] * 9,
    )
    runs = [finish(shards, tmp_path / str(hpi) / "run", hpi=hpi).folder for hpi in (90, 115)]
    results = evaluate(EvaluateConfig(runs=runs))
    assert {name: test["embryos"] for name, test in results["test"].items()} == {"90/run": 5, "115/run": 5}
    assert results["notes"] == ["2 embryos are left out because not every run can score them."]
