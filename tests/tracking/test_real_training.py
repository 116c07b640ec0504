"""What a real training leaves in W&B, and whether the dashboard can show it."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

from embryo_dist.config.tracking import DashboardConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.runs import Run
from embryo_dist.tracking.dashboard import dashboard
from embryo_dist.tracking.shared import final_metrics, shared_options
from embryo_dist.training.train import best_score, epochs, train
from tests import packing
from tests.tracking.offline import attempts, every_byte

MARKER = "zq7marker"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two ranks train from the command line, with the marker in every id, path and place."""
    home = tmp_path_factory.mktemp(MARKER)
    shards = packing.blobs(home / f"{MARKER}-shards", prefix=MARKER)
    start, out = home / f"{MARKER}-start", home / f"{MARKER}-run"
    train(TrainConfig(data=shards, out=start, backbone="cbr-tiny", unfreeze=0, wandb="disabled"))
    command = ["train", "--data", shards, "--out", out, "--init", start, "--epochs", "2", "--devices", "2"]
    places = dict.fromkeys(("HOME", "TMPDIR", "SLURM_JOB_NAME", "USER"), str(home))
    environment = os.environ | places | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "embryo_dist", *command], cwd=home, env=environment, check=True)
    (attempt,) = attempts(out)
    return Run(out), attempt


def test_no_byte_holds_an_id_or_a_path(trained):
    run, _ = trained
    assert MARKER in run.predictions_file.read_text() and MARKER in run.config_file.read_text()
    written = every_byte(run.folder / "wandb")
    assert b"views_per_second" in written and MARKER.encode() not in written
    assert sys.prefix.encode() not in written


def test_paths_among_the_options_are_left_out():
    config = TrainConfig(
        data=MARKER,
        out=MARKER,
        init=MARKER,
        backbone=f"{MARKER}.safetensors",
        albumentations={"HistogramMatching": {"reference_images": [MARKER]}},
    )
    assert MARKER not in json.dumps(shared_options(config))
    assert (
        shared_options(TrainConfig(data="a", out="b", backbone="vgg16.tv_in1k"))["backbone"]
        == "vgg16.tv_in1k"
    )


def test_every_line_and_the_final_metrics_arrive(trained):
    run, attempt = trained
    for key in ("loss", "val_auc", "negatives", "views_per_second"):
        assert attempt.series(key) == [line[key] for line in run.metrics() if key in line] != []
    assert attempt.summary["score"] == best_score(run)
    results = run.results()
    assert (attempt.summary["test/auc"], attempt.exit_code) == (results["test"]["auc"], 0)
    assert attempt.series("calibration/observed") == [
        each["observed"] for each in results["test"]["reliability"]
    ]
    (matrix,) = run.folder.glob("wandb/*/files/media/html/*")
    cells = re.findall(r"<td>(\d+)</td>", matrix.read_text())
    assert list(map(int, cells)) == np.ravel(results["test"]["confusion"]).tolist()


def test_the_roc_is_scikit_learns_at_fixed_rates(tmp_path):
    random, run = np.random.default_rng(0), Run(tmp_path)
    positive = random.random(300) < 0.4
    score = (random.normal(positive, 1)).round(1)  # With ties.
    table = pd.DataFrame({"split": "test", "label": np.where(positive, "<b>yes", "no"), "score": score})
    table.to_csv(run.predictions_file)
    lone = {"score": 0.123, "observed": 1.0, "embryos": 1}
    test = {"counts": {"no": 1, "<b>yes": 1}, "confusion": [[1, 0], [0, 1]], "reliability": [lone]}
    run.results_file.write_text(json.dumps({"test": test, "positive": "<b>yes"}))
    false, true, _ = sklearn.metrics.roc_curve(positive, score, drop_intermediate=False)
    figures = final_metrics(run)
    assert figures["points"] == [
        {"roc/false_positive_rate": rate, "roc/true_positive_rate": true[false <= rate].max()}
        for rate in np.arange(21) / 20
    ]
    assert "<b>" not in figures["confusion"]


def test_a_trial_that_is_finished_later_adds_its_figures_and_chosen_files_once(blob_shards, tmp_path):
    config = TrainConfig(
        data=blob_shards, out=tmp_path, backbone="cbr-tiny", epochs=1, wandb_upload=("model",)
    )
    list(epochs(config))
    train(config), train(config)
    trial, finished = attempts(tmp_path)
    assert trial.config["devices"] == 1  # As resolved: a panel plots speed against it.
    assert "test/auc" not in trial.summary and "test/auc" in finished.summary
    assert finished.series("loss") == trial.series("loss")
    (uploaded,) = tmp_path.glob("wandb/*/files/*.*")
    assert uploaded.read_bytes() == Run(tmp_path).model_file.read_bytes() and not uploaded.is_symlink()


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_every_panel_names_keys_that_are_logged(trained, tmp_path):
    _, attempt = trained
    history = {key.removesuffix("._type") for row in attempt.history for key in row}
    logged = history | {f"summary:{key}" for key in attempt.summary}
    logged |= {f"config:{key}.value" for key, value in attempt.config.items() if value is not None}

    places = dashboard(DashboardConfig(out=tmp_path))
    assert list(places) == ["training", "sweep", "throughput"]
    named = set()
    for place in places.values():
        with open(place) as file:
            sections = json.load(file)["section"]["panelBankConfig"]["sections"]
        for panel in (panel["config"] for section in sections for panel in section["panels"]):
            keys = [*panel.get("metrics", ()), *panel.get("mediaKeys", ())]
            keys += [panel[axis] for axis in ("xAxis", "yAxis") if axis in panel]
            keys += [column["accessor"] for column in panel.get("columns", ())]
            assert keys
            named.update(keys)
    assert named - logged == {"gpu_memory_gib", "val_score"}  # These ranks ran on CPUs, with two classes.


@pytest.mark.gpu
def test_gpu_memory_is_logged(blob_shards, tmp_path):
    train(TrainConfig(data=blob_shards, out=tmp_path, backbone="cbr-tiny", epochs=1, devices=1))
    assert min(attempts(tmp_path)[0].series("gpu_memory_gib")) > 0
