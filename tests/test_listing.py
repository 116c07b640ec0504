"""`runs`, on a real training and on the stored synthetic sweep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from embryo_dist import RunsConfig, TrainConfig, UserError, list_runs, train
from embryo_dist.runs import Run
from embryo_dist.training.train import epochs

SWEEP = Path(__file__).with_name("formats") / "1" / "sweep-0.2.0"


def listed(folder):
    return list_runs(RunsConfig(dir=folder)).set_index("run")


def trial(folder):
    return Run(shutil.copytree(SWEEP / "trials/002", folder))


def test_a_run_is_running_then_stopped_then_done(blob_shards, tmp_path):
    options = {"backbone": "cbr-tiny", "epochs": 2, "batch_size": 16, "wandb": "disabled"}
    config = TrainConfig(data=blob_shards, out=tmp_path / "deep/run", **options)
    training = epochs(config)
    first = next(training)
    assert listed(tmp_path)["state"].to_dict() == {"deep/run": "running"}
    training.close()
    row = listed(tmp_path).loc["deep/run"]
    assert (row["state"], row["val_score"]) == ("stopped at step 3", first["val_auc"])

    results = train(config)
    row = listed(config.out).loc["."]
    assert (row["state"], row["test_auc"], row["note"]) == ("done", results["test"]["auc"], "")


def test_the_command_shows_what_differs_without_torch_and_writes_nothing(tmp_path):
    shutil.copytree(SWEEP, tmp_path / "[bold]sweep")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    code = (
        "import sys; from embryo_dist.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    shown = subprocess.run([sys.executable, "-c", code, "runs", tmp_path], capture_output=True, check=True)
    assert shown.stdout.decode().splitlines() == [
        "run                     state  temperature  val_score",
        "[bold]sweep/trials/001  done   0.5          1.000",
        "[bold]sweep/trials/002  done   0.1          0.800",
    ]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_sweeps_and_studies_say_how_their_runs_ended(tmp_path):
    sweep = shutil.copytree(SWEEP, tmp_path / "sweep")
    state = json.loads((sweep / "sweep.json").read_text())
    state["trials"][0]["status"], state["trials"][1]["status"] = "pruned", "running"
    state["trials"].append({"values": {"temperature": 0.2}, "status": "failed", "cause": "No memory."})
    (sweep / "sweep.json").write_text(json.dumps(state))
    (sweep / "trials/003").mkdir()
    (trial(tmp_path / "study/runs/a/seed-2").folder / "encoder.done").touch()
    trial(tmp_path / "study/runs/a/seed-10")
    (tmp_path / "study/runs.csv").write_text(
        "run,seed,status,cause,folder\na,10,failed,No disk.,runs/a/seed-10\n"
    )

    assert list(listed(tmp_path)[["state", "note"]].itertuples(name=None)) == [
        ("study/runs/a/seed-2", "done", ""),
        ("study/runs/a/seed-10", "failed", "No disk."),
        ("sweep/trials/001", "pruned", ""),
        ("sweep/trials/002", "stopped at step 2", ""),
        ("sweep/trials/003", "failed", "No memory."),
    ]
    assert listed(sweep / "trials/001")["state"].tolist() == ["pruned"]


def test_every_kind_of_score_is_shown(tmp_path):
    several = trial(tmp_path / "several")
    tasks = {"viability": {"test": {"auc": 0.7}}, "quality": {"test": {"auc": 0.8, "concordance": 0.6}}}
    several.results_file.write_text(json.dumps({"tasks": tasks}))
    with several.metrics_file.open("a") as file:
        file.write('{"step": 3, "val_score": 0.9, "val_auc": 0.1, "kept": true}\n')
        file.write('{"step": 4, "val_score": 0.2, "kept": false}\n')
    (tmp_path / "folds").mkdir()
    (tmp_path / "folds/crossval.json").write_text('{"folds": 2, "format": 1, "group": "g"}')
    (tmp_path / "folds/results.json").write_text('{"out_of_fold": {"auc": 0.65}}')
    (tmp_path / "evaluation").mkdir()
    (tmp_path / "evaluation/results.json").write_text('{"task": "viability", "test": {"auc": 0.5}}')

    scores = listed(tmp_path).select_dtypes(float)
    assert scores.index.tolist() == ["folds", "several"]
    assert scores.loc["folds"].dropna().to_dict() == {"out_of_fold_auc": 0.65}
    wanted = {"val_score": 0.9, "viability_test_auc": 0.7, "quality_test_concordance": 0.6}
    assert scores.loc["several"].dropna().to_dict() == wanted


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "results.json"])
@pytest.mark.parametrize("content", [b'{"step": \n', b"[1]\n", b"\xff\x00\n"])
def test_a_damaged_run_says_so_beside_the_others(name, content, tmp_path):
    (trial(tmp_path / "damaged").folder / name).write_bytes(content)
    trial(tmp_path / "sound")
    table = listed(tmp_path)
    assert table["note"].to_dict() == {"damaged": f"{name} is damaged", "sound": ""}
    assert table["val_score"]["sound"] == pytest.approx(0.8)
    assert "done" not in table["state"].tolist()


def test_half_written_runs_and_folders_without_any(tmp_path):
    assert listed(tmp_path).empty
    with pytest.raises(UserError, match="is not a folder"):
        listed(tmp_path / "nowhere")
    with trial(tmp_path / "cut").metrics_file.open("a") as file:
        file.write('{"step": 3, "lo')
    (tmp_path / "new").mkdir()
    Run(tmp_path / "new").fingerprint_file.touch()
    table = listed(tmp_path)
    assert table["state"].tolist() == ["stopped at step 2", "stopped at step 0"]
    assert table["note"].tolist() == ["metrics.jsonl ends in half a line", "config.yaml is missing"]
    assert pd.isna(table["val_score"]["new"])
