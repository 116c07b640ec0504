"""`crossval` as a job: what it computes, how it stops and resumes, and where it runs."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from embryo_dist import (
    CrossvalConfig,
    EvaluateConfig,
    RunsConfig,
    SubmitConfig,
    TrainConfig,
    UserError,
    evaluate,
    list_runs,
    submit,
    train,
)
from embryo_dist.cli import main
from embryo_dist.cluster import slurm
from embryo_dist.errors import Interrupted
from embryo_dist.files import locked
from embryo_dist.models.encoder import Encoder
from embryo_dist.runs import Run
from embryo_dist.tables import read_table
from embryo_dist.tune.crossval import needs_ray
from tests.browser import open_page
from tests.cluster.isolation import require_isolation, wait_for
from tests.cluster.local_slurm import job_field, running_slurm, tasks_of
from tests.tune.cohort import FROZEN, cohort_shards, cross_validate

TRAINED = {"unfreeze": "all", "epochs": 2}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return cohort_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="module")
def frozen(shards, tmp_path_factory):
    cross_validate(shards, out := tmp_path_factory.mktemp("frozen"))
    return out


@pytest.fixture(scope="module")
def trained(shards, tmp_path_factory):
    cross_validate(shards, out := tmp_path_factory.mktemp("trained"), **TRAINED)
    return out


def scores(folder):
    return (
        read_table(folder / "predictions.csv").set_index(["embryo", "split"])["score"].astype(float).to_dict()
    )


def command(shards, out, **options):
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in (FROZEN | options).items())
    return ["crossval", f"--data={shards}", f"--out={out}", *flags]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_frozen_fold_is_the_run_that_train_makes(frozen, tmp_path):
    options = vars(Run(frozen / "folds/1").config()) | {"out": tmp_path}
    train(TrainConfig(**options))
    assert scores(tmp_path) == pytest.approx(scores(frozen / "folds/1"), abs=1e-4)


@pytest.mark.parametrize("cache", ["on", "off", "unwritable"])
def test_a_frozen_encoder_sees_each_view_once(cache, shards, frozen, tmp_path, monkeypatch, no_pages):
    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path / "cache"))
    if cache == "off":
        monkeypatch.setenv("EMBRYO_DIST_FEATURE_CACHE_GIB", "0")
    elif cache == "unwritable":
        (tmp_path / "cache").touch()
    forward, views = Encoder.forward, []

    def counted(encoder, images):
        views.append(0 if images.is_meta else len(images))
        return forward(encoder, images)

    monkeypatch.setattr(Encoder, "forward", counted)
    cross_validate(shards, tmp_path / "cv")
    assert sum(views) == 8 * 96
    assert scores(tmp_path / "cv") == pytest.approx(scores(frozen), abs=1e-4)
    cross_validate(shards, tmp_path / "other", task="grade")
    assert sum(views) == 8 * 96 * (1 if cache == "on" else 2)


def test_two_ranks_share_the_features_and_need_no_ray(shards, frozen, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "EMBRYO_DIST_FEATURE_CACHE_GIB": "0"}
    words = command(shards, tmp_path / "cv", devices=2)
    subprocess.run([sys.executable, "-m", "embryo_dist", *words], env=environment, check=True)
    assert scores(tmp_path / "cv") == pytest.approx(scores(frozen), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "nodes", "gpus", "wanted"),
    [
        ({"unfreeze": 0}, 1, 8, False),
        ({}, 1, 1, False),
        ({}, 1, 2, True),
        ({"devices": 2}, 1, 3, False),
        ({}, 2, 1, True),
        ({"runs_per_device": 2}, 1, 0, True),
    ],
)
def test_ray_is_for_folds_that_train_at_once(options, nodes, gpus, wanted):
    assert needs_ray(CrossvalConfig(data="shards", out="cv", **options), nodes, gpus) is wanted


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "before",
    [
        "crossval.json",
        *(f"1/{name}" for name in ("shards.sha256", "config.yaml", "model.safetensors", "provenance.json")),
        "1/results.json",
        "cv/predictions.csv",
        "cv/results.json",
    ],
)
def test_it_carries_on_after_a_kill_before_any_file(before, shards, frozen, tmp_path, monkeypatch, no_pages):
    replace = os.replace

    def dying(source, target):
        if str(target).endswith(before):
            raise Killed
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", dying)
        cross_validate(shards, tmp_path / "cv")
    cross_validate(shards, tmp_path / "cv")
    assert scores(tmp_path / "cv") == pytest.approx(scores(frozen), abs=1e-4)


@pytest.mark.parametrize("kind", ["frozen", "trained"])
def test_a_signal_at_the_end_of_a_fold_stops_the_next(kind, shards, request, tmp_path, monkeypatch, no_pages):
    whole, options, replace = request.getfixturevalue(kind), TRAINED if kind == "trained" else {}, os.replace

    def signalling(source, target):
        if str(target).endswith("0/results.json"):
            signal.raise_signal(signal.SIGUSR1)
        replace(source, target)

    monkeypatch.setattr(os, "replace", signalling)
    with pytest.raises(Interrupted):
        cross_validate(shards, tmp_path, **options)
    listed = list_runs(RunsConfig(dir=tmp_path)).set_index("run")
    assert listed["state"].to_dict() == {".": "stopped after 1 of 3 folds", "folds/0": "done"}
    first = contents(tmp_path / "folds/0")
    results, _ = cross_validate(shards, tmp_path, **options)
    assert contents(tmp_path / "folds/0") == first
    assert scores(tmp_path) == pytest.approx(scores(whole), abs=1e-4)
    listed = list_runs(RunsConfig(dir=tmp_path)).set_index("run")
    assert listed["out_of_fold_auc"].dropna().to_dict() == {".": results["out_of_fold"]["auc"]}
    assert list(listed["state"]) == ["done"] * 4


def test_a_folder_with_no_fold_yet_takes_other_folds(shards, frozen, tmp_path, no_pages):
    shutil.copy(frozen / "crossval.json", tmp_path)
    assert set(cross_validate(shards, tmp_path, folds=2)[1]["fold"]) == {"0", "1"}


@pytest.mark.parametrize(
    "other",
    [{"folds": 2}, {"folds": "clinic"}, {"all_patients": True}, {"task": "grade"}, {"seed": 1}, TRAINED],
    ids=str,
)
def test_other_options_are_refused_without_harm(other, shards, frozen):
    before = contents(frozen)
    with pytest.raises(UserError, match=r"holds a run with --.*choose another --out"):
        cross_validate(shards, frozen, **other)
    assert contents(frozen) == before


def test_later_folds_cannot_take_another_default_batch(shards, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "cv", ignore=shutil.ignore_patterns("2"))
    with pytest.raises(UserError, match="--batch-size 16, not 32"):
        cross_validate(shards, out, **TRAINED, devices=2)


def test_the_guard_knows_its_folder(shards, frozen, tmp_path):
    before = contents(frozen)
    with pytest.raises(UserError, match="holds a cross-validation"):
        train(TrainConfig(data=shards, out=frozen, backbone="cbr-tiny"))
    with pytest.raises(UserError, match="holds a cross-validation"):
        evaluate(EvaluateConfig(runs=[frozen], out=frozen))
    with pytest.raises(UserError, match="holds a run:"):
        cross_validate(shards, frozen / "folds/0")
    with pytest.raises(UserError, match="other shards"):
        cross_validate(cohort_shards(tmp_path / "others", seed=1), frozen)
    with locked(frozen), pytest.raises(UserError, match="Another job is using"):
        cross_validate(shards, frozen)
    assert contents(frozen) == before
    (tmp_path / "mine/folds").mkdir(parents=True)
    with pytest.raises(UserError, match="did not make it"):
        cross_validate(shards, tmp_path / "mine")


@pytest.mark.parametrize(("text", "message"), [('{"folds": 3', "damaged"), (None, "format 2: upgrade")])
def test_a_mark_that_cannot_be_read_is_refused(text, message, shards, frozen, tmp_path, capsys):
    (tmp_path / "crossval.json").write_text(text or '{"folds": 3, "format": 2, "group": "g"}')
    for words in (command(shards, tmp_path), ["evaluate", str(tmp_path)]):
        assert main(words) == 1
        assert message in capsys.readouterr().err


def test_a_moved_folder_redraws_its_report_and_keeps_its_folds(shards, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "cv")
    folds = contents(out / "folds")
    results, _ = cross_validate(shards, out, **TRAINED, subgroups=["clinic"])
    assert list(results["out_of_fold"]["subgroups"]["clinic"]) == ["east", "north", "south"]
    assert contents(out / "folds") == folds
    text = open_page(out / "report.html").text
    within = results["out_of_fold"]["within_folds"]["mean"]
    assert "Cross-validated in 3 folds" in text and "north" in text and f"within folds: {within:.3f}" in text


@pytest.mark.slow
def test_folds_share_the_devices_through_ray(shards, trained, tmp_path, capfd):
    require_isolation()
    assert main(command(shards, tmp_path, **TRAINED, runs_per_device=2)) == 0
    assert "Ray is up" in capfd.readouterr().out
    np.testing.assert_allclose([*scores(tmp_path).values()], [*scores(trained).values()], atol=2e-3)
    assert main(command(shards, tmp_path, **TRAINED, runs_per_device=2)) == 0
    assert "Ray is up" not in capfd.readouterr().out


def test_submit_checks_the_folds_and_the_nodes(shards, tmp_path):
    with pytest.raises(UserError, match="Column age is blank"):
        submit(SubmitConfig(command=command(shards, tmp_path, folds="age"), dry_run=True))
    with pytest.raises(UserError, match="run on one node"):
        submit(SubmitConfig(command=command(shards, tmp_path), nodes=2, dry_run=True))


@pytest.mark.slow
def test_a_signalled_job_on_two_nodes_requeues_and_ends(shards, trained, tmp_path, capsys):
    out = tmp_path / "cv"
    with running_slurm():
        job = submit(SubmitConfig(command=command(shards, out, **TRAINED), nodes=2, cpus=1))
        wait_for(lambda: any(out.glob("folds/*/config.yaml")))
        for task in tasks_of(job.number):
            task.send_signal(signal.SIGUSR1)
        slurm.follow(job.number, job.log)
        assert job_field(job.number, "RestartCnt") == "1"
    assert "Ray is up on 2 nodes" in capsys.readouterr().out
    assert scores(out) == pytest.approx(scores(trained), abs=2e-3)


def test_a_note_of_every_fold_is_said_once(shards, tmp_path, no_pages):
    results, _ = cross_validate(shards, tmp_path, task="implanted", transfer="transfer")
    assert results["notes"] == Run(tmp_path / "folds" / "0").results()["notes"] != []
