import shutil
from dataclasses import replace

import pytest
from PIL import Image
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

from embryo_dist import EvaluateConfig, UserError, evaluate
from embryo_dist.models.saved import load_model, save_model
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from tests.browser import open_page

CURVES = {"roc", "precision_recall", "decision_curve", "confusion", "reliability"}


def shown(block, name):
    return "{:z.3f} {:z.3f} to {:z.3f}".format(block[name], *block["intervals"][name])


def figures(folder, suffix="svg"):
    return {path.stem for path in (folder / "figures").glob(f"*.{suffix}")}


def predicted(run, shards, split):
    """predictions.csv, with the shards' columns."""
    table = read_table(run.predictions_file).query("split == @split")
    return table.merge(open_shards(shards).samples, on="embryo", suffixes=("", "_"))


@pytest.mark.parametrize(
    ("kind", "metrics", "drawn", "absent"),
    [
        ("binary", ("precision", "npv"), CURVES, ("Concordance 0", "Transfers")),
        ("multiclass", ("auc", "f1"), CURVES, ("NPV", "raters", "Columns alone")),
        ("ordinal", ("concordance", "kappa"), {"confusion", "reliability"}, ("NPV", "Decision", "threshold")),
        ("numeric", ("concordance", "mae"), {"scatter", "reliability"}, ("AUC", "Brier", "Confusion")),
        ("folds", ("precision", "npv"), CURVES, ("Validation",)),
    ],
)
def test_a_page_says_once_what_applies_to_its_task(trained, kind, metrics, drawn, absent):
    run = trained(kind)
    results, page = run.results(), open_page(run.report_file)
    test = results["out_of_fold" if kind == "folds" else "test"]
    assert [page.text.count(shown(test, name)) for name in (*metrics, "calibration_slope")] == [1, 1, 1]
    assert [words for words in (*absent, "-0.000", "supcon", " nan ", "None") if words in page.text] == []
    names = {f"{results['task']}_{name}" for name in drawn} | {"tsne"}
    assert figures(run.folder) == figures(run.folder, "png") == names
    assert sum(source.startswith("data:image/svg") for source in page.images) == len(names)


def test_transferred_embryos_lead_among_several_tasks(trained, study_shards):
    run = trained("several")
    tasks, text = run.results()["tasks"], open_page(run.report_file).text
    table = predicted(run, study_shards, "test")
    known = table[(table["transfer"] != "") & table["implanted_label"].isin(["no", "yes"])]
    transferred = tasks["implanted"]["test"]["transfers"]["transferred"]
    assert transferred["auc"] == pytest.approx(
        roc_auc_score(known["implanted_label"], known["implanted_score"].astype(float))
    )
    assert f"implanted {shown(transferred, 'auc')} AUC, transferred alone" in text
    assert text.count(shown(tasks["implanted"]["test"], "auc")) == text.count("Concordance is the share") == 1

    icm = tasks["icm"]["test"]["raters"]["model"]["panel"]
    assert icm["kappa"] == pytest.approx(
        cohen_kappa_score(table["icm_prediction"], table["panel"].str[1], weights="quadratic")
    )
    assert f"The model and panel 80 embryos of 20 patients {shown(icm, 'kappa')}" in text
    assert tasks["implanted"]["test"]["raters"] is None


def test_the_threshold_finds_the_chosen_share_of_validation(trained, study_shards):
    run = trained("binary")
    table = predicted(run, study_shards, "val")
    found = recall_score(table["label"], table["prediction"], pos_label="viable")
    assert 0.9 <= found < 0.9 + 1 / (table["label"] == "viable").sum()


@pytest.mark.parametrize(
    ("kind", "split", "part"), [("binary", "test", "test"), ("folds", "out_of_fold", "fold 1")]
)
def test_the_cohort_is_described_and_no_one_is_named(trained, study_shards, kind, split, part):
    run = trained(kind)
    table, found = predicted(run, study_shards, split), run.results()["cohort"][part]
    table = table[table["fold"] == "1"] if kind == "folds" else table
    ages = table["age"][table["age"] != ""].astype(float)
    assert found == {
        "patients": table["patient"].nunique(),
        "embryos": len(table),
        "columns": {
            "viability": {"missing": 0, "counts": table["label"].value_counts().to_dict()},
            "age": {"missing": len(table) - len(ages), "quartiles": list(ages.quantile([0.25, 0.5, 0.75]))},
            "clinic": {"missing": 0, "counts": table["clinic"].value_counts().to_dict()},
            "record": {"missing": 0, "distinct": table["patient"].nunique()},
        },
    }
    shared = [run.results_file, *run.folder.glob("figures/*.svg")]
    for text in (path.read_text() for path in shared):
        assert not any(
            name in text for name in [*table["embryo"], *table["patient"], *table["record"], "<image"]
        )


def test_an_ensemble_is_tested_on_the_blind_split(trained, tmp_path):
    results = evaluate(EvaluateConfig(runs=[trained("folds").folder], raters="second_look", out=tmp_path))
    text = open_page(tmp_path / "report.html").text
    assert "The ensemble of 3 folds, tested on 80 embryos of 20 patients" in text
    assert list(results["cohort"]) == ["test"]
    assert shown(results["test"]["raters"]["label"]["second_look"], "kappa") in text
    assert "Columns alone" in (tmp_path / "figures" / "viability_decision_curve.svg").read_text()


def test_side_by_side_the_transferred_lead_and_an_old_frozen_run_is_called_frozen(trained, tmp_path):
    old = shutil.copytree(trained("several").folder, tmp_path / "old")
    model = load_model(old / "model.safetensors")
    model.card = replace(model.card, method="supcon")
    save_model(model, old / "model.safetensors")
    results = evaluate(EvaluateConfig(runs=[trained("several").folder, old], out=tmp_path / "both"))
    text, test = open_page(tmp_path / "both/report.html").text, results["tasks"]["implanted"]["test"]["old"]
    assert shown(test["transfers"]["transferred"], "auc") in text
    assert shown(test, "auc") not in text
    assert "old cbr-tiny, frozen" in text
    assert "supcon" not in text


def test_figures_are_replaced_and_the_users_files_are_not(trained, tmp_path):
    run = shutil.copytree(trained("numeric").folder, tmp_path / "run")
    with Image.open(run / "figures/diameter_scatter.png") as image:
        assert (image.size, image.info["dpi"]) == ((1320, 1110), pytest.approx((300, 300), abs=0.01))
    (run / "figures/roc.svg").write_text("<svg/>")
    for stale in (trained("ordinal").folder / "figures").glob("grade_*"):
        shutil.copy(stale, run / "figures")
    evaluate(EvaluateConfig(runs=[run]))
    assert figures(run) == figures(run, "png") | {"roc"} == figures(trained("numeric").folder) | {"roc"}

    kept = shutil.copy(run / "figures/diameter_scatter.png", run / "figures/old_scatter.png")
    with pytest.raises(UserError, match=r"old_scatter\.png exists"):
        evaluate(EvaluateConfig(runs=[run]))
    assert kept.exists()
