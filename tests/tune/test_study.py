"""Studies on real Ray."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from embryo_dist import StudyConfig, UserError, study
from embryo_dist.runs import Run
from embryo_dist.training.train import best_score, epochs, train
from embryo_dist.tune import pool
from embryo_dist.tune.study import check_study
from embryo_dist.tune.trial import Outcome
from tests import packing
from tests.browser import open_page
from tests.cluster.isolation import Family, require_isolation
from tests.evaluation.finishing import finish
from tests.tune.faint import faint_shards

PLAN = {
    "backbone": "cbr-tiny",
    "epochs": 1,
    "checkpoint_every": 1,
    "wandb": "disabled",
    "seeds": 2,
    "runs": {
        "base": {},
        "same": {"head": "mlp"},
        "warm": {"temperature": 0.5},
        "transfer": {"method": "ce", "init": "base", "unfreeze": 0},
        "wide": {"backbone": "cbr-large-wide"},
    },
    "tables": {
        "Temperature <b>": {
            "by": ["temperature"],
            "runs": ["base", "same", "warm", "wide"],
            "figures": ["curve"],
        },
        "Transfer": {
            "by": ["init"],
            "runs": ["base", "transfer"],
            "split": "test",
            "figures": ["roc", "tsne", "gradcam"],
        },
    },
}


def test_a_study_trains_in_order_tabulates_and_skips_what_is_done(
    tmp_path, tmp_path_factory, capfd, monkeypatch
):
    require_isolation()
    monkeypatch.setattr(pool, "SECONDS_BETWEEN_NEWS", 0.1)
    shards = faint_shards(tmp_path_factory.mktemp("shards"))
    config = StudyConfig(**PLAN, data=shards, out=tmp_path)
    tables = study(config).set_index(["table", "run", "metric"])
    printed = capfd.readouterr()
    assert printed.err == ""
    assert "an option that you gave: wide" in printed.out
    assert "base (seed 0): starting\n" in printed.out
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["base", "transfer", "warm"]
    runs = {
        name: [Run(tmp_path / f"runs/{name}/seed-{seed}") for seed in (0, 1)]
        for name in ("base", "warm", "transfer")
    }
    assert [run.config().init for run in runs["transfer"]] == [run.folder for run in runs["base"]]
    assert [run.config().seed for run in runs["warm"]] == [0, 1]
    assert not any(run.predictions_file.exists() for run in runs["warm"])  # The test split stayed shut.
    assert [len(list(run.checkpoints.iterdir())) for run in runs["warm"]] == [1, 1]

    def test_auc(run):
        rows = pd.read_csv(run.predictions_file).query("split == 'test'")
        return roc_auc_score(rows["label"] == "viable", rows["score"])

    base, transfer = (np.array([test_auc(run) for run in runs[name]]) for name in ("base", "transfer"))
    assert transfer.std() > 0
    row = tables.loc["Transfer", "transfer", "auc"]
    assert [row["mean"], row["sd"], row["se"]] == pytest.approx(
        [transfer.mean(), transfer.std(ddof=1), transfer.std(ddof=1) / 2**0.5]
    )
    assert (row["against"], row["options"]) == ("base", "init base")
    assert row["low"] <= row["difference"] == pytest.approx((transfer - base).mean())
    assert tables.loc["Temperature <b>", "warm", "auc"]["mean"] == pytest.approx(
        np.mean([best_score(run) for run in runs["warm"]])
    )
    assert len(pd.read_csv(tmp_path / "tables.csv")) == len(tables) == 4 * 6

    page = open_page(tmp_path / "report.html")
    assert "b" not in page.tags
    for words in ("Temperature <b>", "transfer minus base", "ROC curves", "t-SNE", "Grad-CAM", "Left out"):
        assert words in page.text

    pd.testing.assert_frame_equal(study(config).set_index(["table", "run", "metric"]), tables)
    assert "all 6 runs are already done" in capfd.readouterr().out
    with pytest.raises(UserError, match="--epochs 1, not 2"):
        study(StudyConfig(**PLAN | {"epochs": 2}, data=shards, out=tmp_path))
    with pytest.raises(UserError, match="--batch-size 16, not 32"):
        check_study(StudyConfig(**PLAN | {"seeds": 3}, data=shards, out=tmp_path, devices=2))


def one_by_one(pool, trials, count):
    for trial in trials:
        list(epochs(trial.config)) if trial.encoder_only else train(trial.config)
        yield Outcome(trial, "finished")


def test_folds_validate_every_patient_and_none_that_an_ancestor_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("embryo_dist.tune.train_all.run_trials", one_by_one)
    random, number = np.random.default_rng(0), np.arange(48)
    samples = pd.DataFrame({
        "embryo": [f"e{n}" for n in number],
        "patient": [f"p{n // 2}" for n in number],
        "split": np.repeat(["train", "val", "test"], [32, 8, 8]),
        "viability": np.array(["nonviable", "viable"])[number % 2],
        "quality": random.choice(["poor", "good"], 48),
    })  # fmt: skip
    shards = packing.pack(tmp_path / "shards", random.integers(0, 256, (48, 32, 32, 3), np.uint8), samples)
    runs = {"base": {}, "scratch": {"task": "quality"}, "transfer": {"task": "quality", "init": "base"}}
    table = {"Transfer": {"by": ["init"], "runs": ["scratch", "transfer"]}}
    options = PLAN | {"seeds": 1, "folds": 2, "unfreeze": 0, "runs": runs, "tables": table}
    tables = study(StudyConfig(**options, data=shards, out=tmp_path / "out"))

    folds = [pd.read_csv(tmp_path / f"out/runs/transfer/seed-{seed}/validation.csv") for seed in (0, 1)]
    assert sorted(pd.concat(folds)["embryo"]) == sorted(samples["embryo"][:40])
    for seed, validated in enumerate(folds):
        seen = pd.read_csv(tmp_path / f"out/runs/base/seed-{seed}/patients.csv").query("split == 'train'")
        assert not set(seen["patient"]) & set(validated["patient"])
    row = tables.set_index(["run", "metric"]).loc["transfer", "auc"]
    assert row["seeds"] == 2 and row["low"] <= row["difference"] <= row["high"]
    aucs = [roc_auc_score(fold["label"] == "good", fold["score"]) for fold in folds]
    assert row["mean"] == pytest.approx(np.mean(aucs))


def test_a_study_says_what_it_cannot_check_and_keeps_its_positive_class(tmp_path, monkeypatch):
    monkeypatch.setattr("embryo_dist.tune.train_all.run_trials", one_by_one)
    shards = packing.blobs(tmp_path / "shards", (8, 4, 4), size=16, classes=("a", "c"))
    model = shutil.copy(finish(shards, tmp_path / "elsewhere").model_file, tmp_path / "shared.safetensors")
    tables = {"Only": {"by": ["init"], "runs": ["only"], "split": "test"}}
    options = PLAN | {"unfreeze": 0, "runs": {"only": {"init": str(model)}}, "tables": tables}
    with monkeypatch.context() as released:
        released.setattr("embryo_dist.targets.choosing.best_class", lambda names, _: names[-1])
        study(StudyConfig(**options | {"seeds": 1}, data=shards, out=tmp_path / "out"))
    study(StudyConfig(**options | {"seeds": 2}, data=shards, out=tmp_path / "out"))
    assert [Run(run).results()["positive"] for run in tmp_path.glob("out/runs/only/*")] == ["c", "c"]
    assert "Overlap could not be checked" in (tmp_path / "out/report.html").read_text()


def test_a_run_that_the_shards_cannot_serve_is_named_before_any_starts(blob_shards, tmp_path):
    runs = PLAN["runs"] | {"day-4": {"hpi": 90}}
    with pytest.raises(UserError, match="Run day-4: These shards hold no times"):
        study(StudyConfig(**PLAN | {"runs": runs}, data=blob_shards, out=tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.fixture
def ray_cluster(monkeypatch):
    """The address of a cluster that someone else runs. Its HOME keeps it from asking clouds about itself."""
    require_isolation()
    family = Family()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        flags = [
            f"--port={port}",
            f"--temp-dir={home}",
            "--num-cpus=1",
            "--num-gpus=0",
            "--object-store-memory=100000000",
        ]
        quiet = ["--disable-usage-stats", "--include-dashboard=false"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", *flags, *quiet]
        try:
            subprocess.run(start, env=os.environ | family.environment | {"HOME": home}, check=True)
            yield f"127.0.0.1:{port}"
        finally:
            family.end()


@pytest.mark.slow
def test_on_a_named_cluster_a_failure_stops_only_the_runs_that_depend_on_it(
    ray_cluster, blob_shards, tmp_path
):
    runs = {"broken": {"lr": 1e30}, "heir": {"init": "broken"}, "sound": {"unfreeze": 0}}
    tables = {"Depth": {"by": ["unfreeze"], "runs": ["heir", "sound"]}}
    options = PLAN | {
        "seeds": 1,
        "runs": runs,
        "tables": tables,
        "data": blob_shards,
        "ray_address": ray_cluster,
    }
    with pytest.raises(UserError, match="needs 2 CPU cores"):
        study(StudyConfig(**options, out=tmp_path / "wide", devices=2))
    with pytest.raises(UserError, match="2 runs that failed"):
        study(StudyConfig(**options, out=tmp_path))
    listed = pd.read_csv(tmp_path / "runs.csv", index_col="run")
    assert listed["status"].to_dict() == {"broken": "failed", "heir": "failed", "sound": "finished"}
    assert "lower --lr" in listed["cause"]["broken"]
    assert "starts from failed" in listed["cause"]["heir"]
    assert set(pd.read_csv(tmp_path / "tables.csv")["run"]) == {"sound"}
