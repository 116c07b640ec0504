import json
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, roc_auc_score

from embryo_dist import train
from embryo_dist.cli import main
from embryo_dist.evaluation.metrics import measure
from embryo_dist.evaluation.results import read_scores
from embryo_dist.models.features import features
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from embryo_dist.targets.binary import Binary
from tests import packing
from tests.browser import Page, open_page
from tests.evaluation.finishing import CPU, clinic, finish
from tests.training.stepping import tiny


def test_the_page_the_results_and_the_predictions_agree(finished):
    run = finished[0]
    results, table = run.results(), read_table(run.predictions_file)
    assert table["split"].value_counts().to_dict() == {"val": 40, "test": 36}
    for split, rows in table.groupby("split"):
        score = rows["score"].astype(float)
        assert results[split]["auc"] == pytest.approx(roc_auc_score(rows["label"] == "viable", score))
        assert results[split]["accuracy"] == accuracy_score(rows["label"], rows["prediction"])
        assert ((rows["prediction"] == "viable") == (score >= results["threshold"])).all()
    assert results["left_out"] == {
        "unlabelled": {"train": 0, "val": 0, "test": 4},
        "kept": {"nonviable": 58, "viable": 58},
        "seen": {"nonviable": 0, "viable": 0},
        "rejected": {"nonviable": 0, "viable": 2},
        "rejected_unlabelled": 1,
    }
    assert results["splits"]["test"] == {"patients": 9, "counts": {"nonviable": 18, "viable": 18}}
    page, test = open_page(run.report_file), results["test"]
    for name in (*Binary.titles, "npv", "calibration_intercept"):
        assert "{:.3f} {:.3f} to {:.3f}".format(test[name], *test["intervals"][name]) in page.text
    for words in ("Against grade", "south small", "synthetic", "not a medical device"):
        assert words in page.text
    assert sum(source.startswith("data:image/svg") for source in page.images) == 6


def test_the_saved_model_gives_the_predictions(finished, home):
    model, shards = load_model(finished[0].model_file), open_shards(home)
    found = features(model.encoder, shards.read, np.arange(80, 116), CPU, symmetric=True)
    assert model.outputs(found, shards.samples[80:116])[0] == pytest.approx(
        read_scores(finished[0], "test")[0].outputs, abs=1e-5
    )
    assert model.card.targets[0].calibrated


def test_test_labels_have_no_say_in_the_model(finished, tmp_path):
    flipped = clinic(tmp_path / "s", viability=["nonviable", "viable"] * 40 + ["viable", "viable"] * 20)
    ours, theirs = load_model(finish(flipped, tmp_path / "r").model_file), load_model(finished[0].model_file)
    assert ours.card == theirs.card
    assert all(map(torch.equal, ours.classifier.parameters(), theirs.classifier.parameters()))


@pytest.mark.parametrize("counts", [(8, 0, 0), (8, 1, 2), (8, 2, 1)])
def test_tiny_splits_say_what_is_missing(counts, tmp_path, capsys):
    run = finish(packing.blobs(tmp_path / "s", counts, size=16), tmp_path / "r", subgroups=("patient",))
    results = json.loads(run.results_file.read_text(), parse_constant=pytest.fail)
    text = Page(run.report_file.read_text()).text
    for split, count in zip(("val", "test"), counts[1:], strict=True):
        assert (results[split]["auc"] is None) == (count < 2)
        assert results[split]["reasons"]["auc"] in text
    assert results["threshold"] == 0.5
    assert "not calibrated" in text
    assert "nan" not in text.split()
    assert "The positive class is viable" in capsys.readouterr().out


@pytest.mark.parametrize("part", ["figures.tsne", "gallery.grad_cam", "report.write_page"])
def test_a_page_that_fails_to_draw_costs_nothing_else(part, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("no such layer\nand a second line")

    with monkeypatch.context() as patch:
        patch.setattr(f"embryo_dist.reports.{part}", fail)
        run = finish(clinic(tmp_path / "s", count=12), tmp_path / "r")
        said = capsys.readouterr().out.splitlines()[-1]
        assert re.search(
            r"not be drawn \(RuntimeError: no such layer and a second line\).*evaluate` draws it again", said
        )
        assert main(["evaluate", str(run.folder)]) == 1
    assert (run.results()["test"]["embryos"], len(read_scores(run, "test")[0])) == (4, 4)
    assert not run.report_file.exists()
    assert main(["evaluate", str(run.folder)]) == 0
    assert run.report_file.exists()


def test_three_classes(tmp_path):
    run = finish(packing.blobs(tmp_path / "s", (24, 36, 12), size=16, classes=tuple("abc")), tmp_path / "r")
    test, saved = run.results()["test"], read_scores(run, "test")[0]
    assert test["auc"] == pytest.approx(roc_auc_score(saved.labels, saved.outputs, multi_class="ovr"))
    assert test["accuracy"] > 0.8
    assert measure(saved)["confusion"] == test["confusion"]


def test_tiles_are_not_called_embryos(tmp_path, capsys):
    shards = clinic(tmp_path / "s", count=24, viability=["benign", "tumour"] * 12, slide=np.arange(24) // 4)
    manifest = json.loads((shards / "manifest.json").read_text()) | {"group_by": "embryo"}
    manifest["preprocessing"]["tiling"] = {"side": 250, "min_tissue": 0.5}
    (shards / "manifest.json").write_text(json.dumps(manifest))
    run = finish(shards, tmp_path / "r", subgroups=("viability",), against=("grade",))
    for text in (Page(run.report_file.read_text()).text, capsys.readouterr().out):
        assert "8 tiles of 2 slides" in text
        assert not re.search(r"embryo(?!-dist)", text.replace(str(tmp_path), ""))


def test_users_text_stays_text(tmp_path):
    names = ["<b>x</b>", "=1+1"]
    classes = ["$\\bad{$ <i>胚", "_@viable"]
    embryos = [f"e{n}" for n in range(16)] + names + [f"f{n}" for n in range(6)]
    shards = clinic(
        tmp_path / "s",
        count=24,
        embryo=embryos,
        viability=classes * 12,
        site="<script>",
        patient=[f"=p{n}" for n in range(24)],
    )
    run = finish(shards, tmp_path / "<u>r", subgroups=("site",), positive=classes[1])
    page = open_page(run.report_file)
    assert all(text in page.text for text in [*names, *classes, "<script>", "<u>r"])
    assert not page.tags & {"b", "i", "u", "script"}
    cells = run.predictions_file.read_text().replace("\n", ",").split(",")
    assert "'=1+1" in cells
    assert not any(cell.startswith("=") for cell in cells)
    assert set(names) <= set(read_table(run.predictions_file)["embryo"])


def test_the_browser_check_notices_a_request(tmp_path):
    (
        tmp_path / "page.html"
    ).write_text("""<meta http-equiv="Content-Security-Policy" content="default-src 'none'">
        <link rel="stylesheet" href="beside.css">""")
    with pytest.raises(AssertionError, match="CONSOLE"):
        open_page(tmp_path / "page.html")


def test_a_lost_report_is_made_again_without_training(blob_shards, tmp_path):
    config, run = tiny(blob_shards, tmp_path, epochs=1), Run(tmp_path)
    results, written = train(config), run.model_file.stat().st_mtime_ns
    assert run.provenance()["calibration"] == {"viability": results["calibration"]}
    for file in (run.results_file, run.predictions_file, run.report_file):
        file.unlink()
    assert train(config) == results
    assert run.model_file.stat().st_mtime_ns == written
    assert sum(source.startswith("data:image/svg") for source in open_page(run.report_file).images) == 7
