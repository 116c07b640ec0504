import dataclasses
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file

from embryo_dist import BuildConfig, SubmitConfig, TrainConfig, UserError, build_shards, submit, train
from embryo_dist.cli import main
from embryo_dist.cluster import slurm
from embryo_dist.config.cluster import Profile
from embryo_dist.config.commands import parse
from embryo_dist.config.schema import to_yaml
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from tests.cluster.isolation import wait_for
from tests.cluster.local_slurm import job_field, running_slurm, tasks_of
from tests.tune.faint import faint_shards

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(blob_shards, tmp_path):
    return ["train", "--data", str(blob_shards), "--out", str(tmp_path / "run"), "--backbone", "cbr-tiny"]


def dry_run(command, **options):
    return submit(SubmitConfig(command=command, dry_run=True, **options)).script


def queued_options(script):
    words = shlex.split(script, comments=True)
    return yaml.safe_load(words[words.index("%s") + 1])


@pytest.mark.parametrize("profile", sorted((ROOT / "cluster").glob("*.yaml")), ids=lambda path: path.name)
def test_every_profile_gives_a_script_and_nothing_else(profile, command, capsys, tmp_path):
    assert main(["submit", "--cluster", str(profile), "--dry-run", "--", *command]) == 0
    script = capsys.readouterr().out
    assert script.startswith("#!/bin/bash\n")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    site = yaml.safe_load(profile.read_text())
    assert f"#SBATCH --gres=gpu:{site['gpus']}\n" in script
    assert queued_options(script)["devices"] == site["gpus"]
    assert not list(tmp_path.iterdir())


def test_flags_override_the_profile_and_no_profile_asks_for_nothing(command):
    script = dry_run(command, cluster=ROOT / "cluster/multi-node.yaml", gpus=2, nodes=1, partition="short")
    for line in (
        "--gres=gpu:2",
        "--nodes=1",
        "--cpus-per-task=24",
        "--partition=short",
        "--mem=0",
        "--exclusive",
    ):
        assert f"#SBATCH {line}\n" in script
    assert "--cpus-per-task=3\n" in dry_run(
        command, cluster=ROOT / "cluster/workstation.yaml", cpus_per_gpu=3
    )
    for options in ({}, {"gpus": 0}):
        assert not re.search("--(gres|mem|time|partition|cpus)", dry_run(command, **options))


def test_the_batch_follows_the_ranks_of_the_job_and_is_then_kept(command, tmp_path):
    first = queued_options(dry_run(command, nodes=2, gpus=1))
    assert (first["batch_size"], first["devices"]) == (32, 1)
    (tmp_path / "run").mkdir()
    Run(tmp_path / "run").config_file.write_text(to_yaml(TrainConfig(**first)))
    Run(tmp_path / "run").fingerprint_file.write_text(open_shards(first["data"]).fingerprint)
    again = queued_options(dry_run(command, gpus=8))
    assert (again["batch_size"], again["devices"]) == (32, 8)


def test_a_queued_sweep_is_the_sweep_that_was_typed(command, tmp_path):
    typed = ["sweep", *command[1:], "--head", "mlp"]
    (tmp_path / "queued.yaml").write_text(yaml.safe_dump(queued_options(dry_run(typed, nodes=2, gpus=4))))
    _, queued = parse(["sweep", "--config", str(tmp_path / "queued.yaml")])
    assert list(queued.axes) == ["temperature", "unfreeze"]
    assert queued.samples() == parse(typed)[1].samples()


@pytest.mark.parametrize(
    ("image", "wanted"),
    [("/images/a b.sif", "apptainer exec --nv"), ("/images/a.sqsh", "--container-image=")],
)
def test_a_container_sees_the_shards_and_the_run(image, wanted, command, blob_shards, tmp_path):
    script = dry_run(
        [*command, "--wandb-group", "/no-folder"], container=image, gpus=1, modules=["cuda/12", "a b"]
    )
    assert wanted in script
    assert "module load cuda/12 'a b'" in script
    mounts = next(
        word for word in shlex.split(script, comments=True) if re.match("--(bind|container-mounts)=", word)
    )
    assert {str(blob_shards), str(tmp_path / "run")} <= set(re.split("[=,:]", mounts))
    assert "/" not in re.split("[=,:]", mounts)
    caches = os.environ["EMBRYO_DIST_CACHE"]
    assert caches in re.split("[=,:]", mounts) and f"mkdir -p {caches} " in script
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR"):
        assert f"export {name}={caches}/" in script


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({}, ["--task", "viabilty"], "did you mean viability"),
        ({}, ["--data", "/nowhere"], "manifest.json"),
        ({}, ["--unfreeze", "9"], "has 4 blocks"),
        ({}, ["--out", "/a\nb"], "line break"),
        ({"gpus": 2}, ["--devices", "4"], "raise --gpus from 2"),
        ({"memory": "64"}, [], "as in 64G"),
        ({"time": "2 hours"}, [], "as in 12:00:00"),
        ({"partition": "a\n#SBATCH --hold"}, [], "should be a name"),
        ({"environment": {"A=1; b": "c"}}, [], "bare name"),
    ],
)
def test_a_mistake_is_found_before_queueing(options, extra, message, command):
    with pytest.raises(UserError, match=message):
        dry_run(command + extra, **options)


def test_other_commands_are_checked_and_never_requeued(blob_shards, tmp_path, monkeypatch):
    assert "requeue" not in dry_run(["shards", "verify", str(blob_shards)])
    with pytest.raises(UserError, match="one node"):
        dry_run(["shards", "verify", str(blob_shards)], nodes=2)
    with pytest.raises(UserError, match=r"holds no model\.safetensors"):
        dry_run(["evaluate", str(tmp_path)])
    with pytest.raises(UserError, match="after `--`"):
        dry_run([])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="no sbatch"):
        submit(SubmitConfig(command=["doctor"]))


def test_times_mean_what_they_do_to_slurm(tmp_path):
    times = {"90": 5400, "5:30": 330, "1:02:03": 3723, "2-3": 183600, "2-3:04": 183840, "1-00:00:01": 86401}
    assert {time: Profile(time=time).seconds for time in times} == times
    (tmp_path / "site.yaml").write_text("time: 12:00:00\n")
    assert SubmitConfig(cluster=tmp_path / "site.yaml").profile().seconds == 12 * 3600


def test_a_signalled_two_node_job_requeues_and_gets_the_unbroken_result(tmp_path, monkeypatch, capsys):
    with running_slurm():
        home = tmp_path / """a "quoted" lab's $HOME"""
        faint_shards(home / "the shards")
        monkeypatch.chdir(home)
        recipe = Path("my recipe.yaml")
        recipe.write_text("backbone: cbr-tiny\nepochs: 3\nbatch_size: 8\nwandb: disabled\n")
        command = ["train", "--config", str(recipe), "--data", "the shards", "--out", "the 'run'"]
        job = submit(SubmitConfig(command=command, nodes=2, gpus=1))
        recipe.write_text("epochs: 1\n")
        run = Run(home / "the 'run'")
        assert job.log.is_relative_to(run.folder)

        wait_for(lambda: run.config_file.exists() or job_field(job.number, "State") in slurm.ENDED)
        for task in tasks_of(job.number):
            task.send_signal(signal.SIGUSR1)
        slurm.follow(job.number, job.log)
        assert job_field(job.number, "RestartCnt") == "1"

    shown = capsys.readouterr().out
    assert re.search(r"resuming from step [1-9]", shown)
    assert "Traceback" not in shown
    assert "Warning" not in shown
    unbroken = dataclasses.replace(run.config(), out=tmp_path / "unbroken", devices=2)
    assert unbroken.epochs == 3
    assert train(unbroken)["test"] == run.results()["test"]
    ours, theirs = load_file(run.model_file), load_file(Run(unbroken.out).model_file)
    assert ours.keys() == theirs.keys()
    assert all((ours[name] == theirs[name]).all() for name in ours)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_real_frames_on_two_nodes_requeue_on_a_cgroup_sites_signal(real_data, tmp_path, capsys):
    source = {"images": real_data / "graded/images", "labels": real_data / "graded/labels.csv"}
    build_shards(BuildConfig(**source, group_by="embryo", out=tmp_path / "shards"))
    run = Run(tmp_path / "run")
    command = ["train", "--data", str(tmp_path / "shards"), "--task", "grade", "--out", str(run.folder)]
    small = ["--backbone", "test_resnet", "--no-pretrained", "--epochs", "4"]
    with running_slurm():
        job = submit(SubmitConfig(command=command + small, nodes=2, gpus=1))
        wait_for(lambda: run.metrics_file.exists() and run.metrics_file.read_text())
        for task in tasks_of(job.number):
            task.send_signal(signal.SIGUSR1)
        slurm.follow(job.number, job.log)
        assert job_field(job.number, "RestartCnt") == "1"
    assert re.search(r"resuming from step [1-9]", capsys.readouterr().out)
    assert run.report_file.exists() and run.config().batch_size == 32


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_job_requeues_and_ends(tmp_path, capsys):
    faint_shards(tmp_path / "shards")
    run = Run(tmp_path / "run")
    command = [
        "train",
        "--data",
        str(tmp_path / "shards"),
        "--out",
        str(run.folder),
        "--backbone",
        "cbr-tiny",
    ]
    command += ["--epochs", "12", "--checkpoint-every", "2", "--stall-timeout", "20", "--wandb", "disabled"]
    with running_slurm():
        job = submit(SubmitConfig(command=command, nodes=2, gpus=1))
        wait_for(lambda: any(run.checkpoints.glob("step-*")))
        (task,) = (task for task in tasks_of(job.number) if task.environ()["SLURM_NODEID"] == "1")
        (rank,) = (each for each in task.children(True) if "embryo_dist.distributed.rank" in each.cmdline())
        rank.suspend()
        slurm.follow(job.number, job.log)
        assert job_field(job.number, "RestartCnt") == "1"
    shown = capsys.readouterr().out
    assert "embryo-dist: Rank 1 made no progress" in shown and "Traceback" not in shown
    assert run.report_file.exists()
