"""Sweeps as 0.2.0 and 0.3.0 left them, on the synthetic shards of format 1. Their paths are relative."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from embryo_dist import SweepConfig, UserError, sweep
from embryo_dist.runs import Run
from embryo_dist.training.train import epochs
from embryo_dist.tune.sweep import check_sweep
from embryo_dist.tune.trial import Outcome

STORED = Path(__file__).with_name("1")
COMMAND = {
    "data": STORED / "shards",
    "space": {"temperature": [0.1, 0.2, 0.5]},
    "search": "grid",
    "prune": False,
    "backbone": "cbr-tiny",
    "task": "viability",
    "batch_size": 32,
    "epochs": 2,
    "trials": 2,
    "wandb": "disabled",
}


def stored(release, folder, **changes):
    return SweepConfig(**COMMAND | changes, out=shutil.copytree(STORED / f"sweep-{release}", folder / "out"))


@pytest.fixture
def trained(monkeypatch):
    """Trials train in this process. The list holds their titles."""
    titles = []

    def one_by_one(pool, trials, *_):
        for trial in trials:
            titles.append(trial.title)
            list(epochs(trial.config))
            yield Outcome(trial, "finished")

    monkeypatch.setattr("embryo_dist.tune.sweep.run_trials", one_by_one)
    return titles


@pytest.mark.parametrize(("release", "patience"), [("0.2.0", 30), ("0.3.0", 200)])
def test_a_sweep_keeps_its_finished_trials_and_its_defaults(release, patience, tmp_path, trained):
    config = stored(release, tmp_path, trials=3)
    before, group = (
        pd.read_csv(config.out / "trials.csv"),
        Run(config.out / "trials/001").config().wandb_group,
    )

    table = sweep(config)
    assert trained == ["trial 3/3"]
    kept = ["trial", "temperature", "score", "status", "epochs_run"]
    assert table.query("trial < 3")[kept].to_dict("list") == before[kept].to_dict("list")
    new = Run(config.out / "trials/003").config()
    assert (new.temperature, new.patience, new.wandb_group) == (0.2, patience, group)

    assert json.loads((config.out / "sweep.json").read_text())["format"] == 2
    pd.testing.assert_frame_equal(sweep(config), table)
    assert trained == ["trial 3/3"]


def test_trials_csv_is_current_while_a_sweep_runs(tmp_path, monkeypatch):
    config, seen = stored("0.3.0", tmp_path, trials=3), []

    def look():
        row = pd.read_csv(config.out / "trials.csv", index_col="trial").loc[3]
        seen.append((row["status"], row["epochs_run"], pd.notna(row["score"])))

    def watched(pool, trials, *_):
        trial = next(trials)
        look()
        for _ in epochs(trial.config):
            yield Outcome(trial, "running")
            look()
        yield Outcome(trial, "finished")
        look()

    monkeypatch.setattr("embryo_dist.tune.sweep.run_trials", watched)
    sweep(config)
    assert seen == [*(("running", epoch, False) for epoch in range(3)), ("finished", 2, True)]


def test_a_sweep_of_0_2_0_keeps_its_learning_rate(tmp_path, trained):
    config = stored("0.2.0", tmp_path, trials=3)
    for file in config.out.glob("trials/*/config.yaml"):  # As it was from pretrained weights, at any batch.
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"lr": 1e-5}))
    sweep(config)
    assert Run(config.out / "trials/003").config().lr == 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "--epochs 2, not 3"),
        ({"patience": 5}, "--patience 30, not 5"),
        ({"batch_size": None}, "--batch-size 32, not 16"),
        ({"prune": True}, "another `prune`"),
        ({"space": {"temperature": [0.1, 0.5]}}, "another `space`"),
        ({"data": STORED.with_name("2") / "shards"}, "other shards"),
    ],
)
def test_another_sweep_is_refused(change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        check_sweep(stored("0.2.0", tmp_path, **change))


def test_an_option_that_a_sweep_lacks_takes_its_default(tmp_path, trained):
    config = stored("0.3.0", tmp_path, trials=3)
    sweep(config)
    saved = json.loads((file := config.out / "sweep.json").read_text())
    del saved["settings"]["prune"]
    file.write_text(json.dumps(saved))
    for file in config.out.glob("trials/*/config.yaml"):
        file.write_text(file.read_text().replace("optimizer: adam\n", ""))

    options = COMMAND | {"out": config.out, "prune": True}
    check_sweep(SweepConfig(**options))
    with pytest.raises(UserError, match="--optimizer adam, not sgd"):
        check_sweep(SweepConfig(**options, optimizer="sgd"))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 3, "settings": {}}', "format 3: upgrade"), ('{"settings": {', "damaged")],
)
def test_a_later_or_damaged_state_gets_a_sentence(text, message, tmp_path):
    config = stored("0.3.0", tmp_path)
    (config.out / "sweep.json").write_text(text)
    with pytest.raises(UserError, match=message):
        check_sweep(config)
