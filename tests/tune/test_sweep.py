"""Sweeps on real Ray."""

import dataclasses
import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml

from embryo_dist import SubmitConfig, SweepConfig, UserError, submit, sweep
from embryo_dist.cli import main
from embryo_dist.cluster import slurm
from embryo_dist.runs import Run
from embryo_dist.training.train import best_score, epochs
from embryo_dist.tune import ray_process, start
from embryo_dist.tune.devices import Machine
from embryo_dist.tune.sweep import check_sweep
from embryo_dist.tune.validation import validations
from tests import packing
from tests.browser import Page, open_page
from tests.cluster.isolation import Family, require_isolation, wait_for
from tests.cluster.local_slurm import ask, job_field, running_slurm
from tests.tune.faint import faint_shards

PROGRAM = [sys.executable, "-m", "embryo_dist"]
ONE_CORE = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
TINY = {"backbone": "cbr-tiny", "wandb": "disabled"}


@pytest.fixture
def family(monkeypatch):
    require_isolation("strace", "taskset")
    family = Family()
    for name, value in family.environment.items():
        monkeypatch.setenv(name, value)
    yield family
    family.end()


def traced(command, log):
    """What `command` printed, the addresses that it and its children reached for, and the whole trace."""
    calls = "trace=connect,sendto,sendmsg,sendmmsg,openat"
    strace = [*f"strace --follow-forks --seccomp-bpf -qq -s0 -e {calls} -e signal=none -o".split(), log]
    done = subprocess.run([*ONE_CORE, *strace, *PROGRAM, *command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    trace = log.read_text()
    addresses = map(
        ipaddress.ip_address, re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    )
    return done.stdout, {getattr(each, "ipv4_mapped", None) or each for each in addresses}, trace


def learning(run):
    return [{name: line.get(name) for name in ("step", "loss", "val_auc")} for line in run.metrics()]


def statuses(out):
    file = out / "sweep.json"
    return [trial["status"] for trial in json.loads(file.read_text())["trials"]] if file.exists() else []


def test_a_default_sweep_stays_on_the_machine_and_its_best_trains(family, tmp_path, monkeypatch):
    home = tmp_path / "a lab's folder"
    faint_shards(home / "shards")
    (scratch := tmp_path / ("long" * 40)).mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.chdir(home)
    command = shlex.split("sweep --data shards --out out --backbone cbr-tiny --epochs 2 --trials 3")

    printed, addresses, trace = traced(command, tmp_path / "trace")
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert "train-000000.tar" in trace
    assert "test-000000.tar" not in trace
    family.assert_gone()
    assert "room for 1 run\n" in printed
    assert all(
        re.match("optuna search|Ray is up|trial|best:|The lead|wrote|to train", line)
        for line in printed.splitlines()
    )
    out = home / "out"
    written = {".lock", "best.yaml", "report.html", "sweep.json", "trials", "trials.csv"}
    assert {path.name for path in out.iterdir()} == written
    assert not list(out.glob("trials/*/checkpoints"))

    table = pd.read_csv(out / "trials.csv")
    runs = [Run(out / folder) for folder in table["run"]]
    assert table["score"].is_monotonic_decreasing
    assert table["score"].nunique() > 1
    for row, run in zip(table.itertuples(), runs, strict=True):
        config = run.config()
        assert (row.temperature, row.head, str(row.unfreeze)) == (
            config.temperature,
            config.head,
            str(config.unfreeze),
        )
        assert row.score == pytest.approx(max(line["val_auc"] for line in validations(run)))
        assert re.fullmatch("sweep-[0-9a-f]+", config.wandb_group)
        assert config.wandb_group == runs[0].config().wandb_group
        assert list(run.folder.glob("wandb/offline-run-*/*.wandb"))

    # One process trained all three, and the last of them learnt just what it would have alone.
    assert len(set(re.findall(r"^(\d+) .*/trials/\d+/log\.txt.*O_APPEND", trace, re.MULTILINE))) == 1
    last = Run(out / "trials/003")
    alone = dataclasses.replace(last.config(), out=tmp_path / "alone", wandb="disabled")
    list(epochs(alone))
    assert learning(last) == learning(Run(alone.out))[: len(learning(last))]

    (home / "shards").rename(home / "moved")
    again = {"data": "moved", "out": "out", "backbone": "cbr-tiny", "trials": 3}
    assert sweep(SweepConfig(**again, epochs=2))["trial"].tolist() == table["trial"].tolist()
    with pytest.raises(UserError, match="--epochs 2, not 3"):
        sweep(SweepConfig(**again, epochs=3))
    with pytest.raises(UserError, match="--epochs 2, not 3"):
        submit(SubmitConfig(command=[*command, "--data", "moved", "--epochs", "3"], dry_run=True))
    # More ranks would give later trials a larger batch than these had.
    with pytest.raises(UserError, match="--batch-size 16, not 32"):
        check_sweep(SweepConfig(**again, epochs=2, devices=2))
    check_sweep(SweepConfig(**again, epochs=2, devices=2, batch_size=16))

    assert main(["train", "--config", "out/best.yaml", "--wandb", "disabled"]) == 0
    assert learning(runs[0]) == learning(Run(out / "best"))[: len(learning(runs[0]))]
    best = Run(out / "best").config()
    assert (best.temperature, best.head) == (table["temperature"][0], table["head"][0])
    assert Run(out / "best").results()["test"]["embryos"] == 24

    monkeypatch.delenv("TMPDIR")  # Chromium cannot cope with so long a one.
    page = open_page(out / "report.html")
    assert len(page.images) == 2
    for words in ("Projection heads", "the noise", "synthetic", f"{table['score'][0]:.3f}"):
        assert words in page.text


def test_a_killed_sweep_resumes_and_a_failed_trial_is_listed(
    family, blob_shards, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    out, file = tmp_path / "out", tmp_path / "sweep.yaml"
    space = {"lr": [1e-3, 2e-3, 3e-3, 1e30]}
    options = {**TINY, "space": space, "search": "grid", "prune": False, "epochs": 3, "batch_size": 8}
    file.write_text(yaml.safe_dump(options))
    command = ["sweep", "--config", str(file), "--data", str(blob_shards), "--out", str(out)]

    with subprocess.Popen([*PROGRAM, *command], stdout=subprocess.DEVNULL) as first:
        table = out / "trials.csv"
        wait_for(lambda: (table.exists() and "finished" in table.read_text()) or first.poll() is not None)
        listening = [
            (process, each.laddr)
            for process in family.living()
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        ]
        first.send_signal(signal.SIGKILL)
    family.assert_gone()
    assert listening
    assert all(address.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1") for _, address in listening)
    done = [
        Run(out / f"trials/{number:03}")
        for number, status in enumerate(statuses(out), 1)
        if status == "finished"
    ]
    assert 0 < len(done) < 3
    written = [(run.folder / "log.txt").read_text() for run in done]

    assert main(command) == 0
    printed = capfd.readouterr()
    assert f"resuming: {len(done)} of 4" in printed.out
    assert printed.err == ""
    assert [(run.folder / "log.txt").read_text() for run in done] == written
    table = pd.read_csv(out / "trials.csv")
    assert sorted(table["lr"]) == space["lr"]
    assert table["status"].tolist() == ["finished", "finished", "finished", "failed"]
    assert table["epochs_run"].tolist()[:3] == [3, 3, 3]
    assert table["lr"][3] == 1e30
    assert "lower --lr" in table["cause"][3]
    assert "lower --lr" in Page((out / "report.html").read_text()).text
    family.assert_gone()


@pytest.mark.slow
def test_a_signalled_sweep_saves_and_its_ray_wants_a_token(family, blob_shards, tmp_path):
    out = tmp_path / "out"
    flags = shlex.split("--backbone cbr-tiny --wandb disabled --epochs 9999 --patience 9999 --trials 1")
    command = [*PROGRAM, "sweep", "--data", blob_shards, "--out", out, *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as running:
        try:
            run = Run(out / "trials/001")
            wait_for(
                lambda: (
                    (run.metrics_file.exists() and run.metrics_file.stat().st_size)
                    or running.poll() is not None
                )
            )
            (head,) = (process for process in family.living() if process.name() == "gcs_server")
            (port,) = {
                each.laddr.port for each in head.net_connections() if each.status == psutil.CONN_LISTEN
            }
            call = f"import ray; print(ray._raylet.GcsClient('127.0.0.1:{port}').get_all_node_info())"
            stranger = {
                **os.environ,
                "RAY_AUTH_MODE": "disabled",
                "RAY_py_gcs_connect_timeout_s": "1",
                "HOME": str(tmp_path),
            }
            refused = subprocess.run(
                [sys.executable, "-c", call], env=stranger, capture_output=True, text=True
            )
            assert (out / ".ray/token").stat().st_mode & 0o077 == 0
        finally:
            running.send_signal(signal.SIGUSR1)
        assert "same command carries on" in running.stderr.read()
    assert running.returncode == 75
    assert refused.returncode
    assert re.search("(?i)authenticat", refused.stderr)
    assert list(run.checkpoints.iterdir())
    assert statuses(out) == ["running"]
    assert not (out / ".ray").exists()
    family.assert_gone()


@pytest.mark.slow
def test_two_rank_trials_are_pruned_and_leave_no_process(family, tmp_path, capfd):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    # One task can be read off the images and the other cannot, so ASHA has no close call to make.
    random, number = np.random.default_rng(0), np.arange(64)
    pixels = random.integers(0, 100, (64, 32, 32, 3)) + 100 * (number % 2)[:, None, None, None]
    samples = pd.DataFrame({"embryo": number, "patient": number, "split": np.repeat(["train", "val"], 32)})
    labels = {"plain": (number % 2).astype(str), "noise": (number // 2 % 2).astype(str)}
    shards = packing.pack(tmp_path / "shards", pixels.astype(np.uint8), samples.assign(**labels))
    options = {**TINY, "data": shards, "out": tmp_path / "out", "devices": 2, "search": "grid", "epochs": 3}
    table = sweep(SweepConfig(**options, space={"task": ["plain", "noise"]}))
    assert table[["task", "status"]].to_numpy().tolist() == [["plain", "finished"], ["noise", "pruned"]]
    printed = capfd.readouterr()
    assert "different embryos or labels" in printed.out
    assert printed.err == ""
    assert all("2 × cpu" in (tmp_path / "out" / folder / "log.txt").read_text() for folder in table["run"])
    family.assert_gone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharing", "wanted"),
    [({"runs_per_device": 2}, ["105", "105", "107", "107"]), ({"devices": 2}, ["105,107"])],
)
def test_trials_get_their_share_of_the_jobs_gpus(family, blob_shards, tmp_path, monkeypatch, sharing, wanted):
    """No machine has these GPUs, so Ray deals them out and the trials then train on the CPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "105,107")
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    for module in (ray_process, start):
        monkeypatch.setattr(module, "this_machine", lambda: Machine(cpus=2, gpus=2))
    space = {"seed": list(range(len(wanted)))}
    table = sweep(SweepConfig(**TINY, **sharing, data=blob_shards, out=tmp_path, space=space, epochs=1))
    assert set(table["status"]) == {"finished"}
    logs = [log.read_text() for log in tmp_path.glob("trials/*/log.txt")]
    given = [re.match(r"on GPU (\S+)", log)[1] for log in logs]
    assert sorted(",".join(sorted(each.split(","))) for each in given) == wanted
    family.assert_gone()


def test_a_worker_reads_home_and_counts_threads_only_once_it_has_been_set_up():
    """Ray starts it under a private HOME, where no pretrained weights are cached."""
    code = (
        "import sys, embryo_dist.tune.worker; sys.exit(bool({'torch', 'huggingface_hub'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_impossible_request_fails_before_ray_starts(blob_shards, tmp_path):
    with pytest.raises(UserError, match=r"--devices 999 needs 999 .* on one node"):
        sweep(SweepConfig(**TINY, data=blob_shards, out=tmp_path / "out", devices=999))
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="holds shards"):
        sweep(SweepConfig(**TINY, data=blob_shards, out=blob_shards))
    (tmp_path / "report.html").write_text("Someone's own.")
    with pytest.raises(UserError, match=r"report\.html exists, and a sweep did not make it"):
        sweep(SweepConfig(**TINY, data=blob_shards, out=tmp_path))
    with pytest.raises(UserError, match="HOST:PORT"):
        sweep(SweepConfig(**TINY, data=blob_shards, out=tmp_path / "out", ray_address="auto"))


@pytest.mark.slow
def test_a_sweep_runs_on_two_slurm_nodes_and_survives_a_requeue(family, blob_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The recipes are then those that ship with the package.
    out = tmp_path / "a 'sweep'"
    flags = ["--backbone", "cbr-tiny", "--wandb", "disabled", "--epochs", "6", "--trials", "2", "--no-prune"]
    command = ["sweep", "--config", "tune/joint.yaml", "--data", str(blob_shards), "--out", str(out), *flags]
    with running_slurm():
        job = submit(SubmitConfig(command=command, cluster="cluster/workstation.yaml", nodes=2, cpus=1))
        wait_for(
            lambda: list(out.glob("trials/*/config.yaml")) or job_field(job.number, "State") in slurm.ENDED
        )
        ask("scancel", "--signal=USR1", str(job.number))
        slurm.follow(job.number, job.log)
    family.assert_gone()
    assert job.log.read_text().count("Ray is up on 2 nodes, with room for 2 runs") == 2
    assert statuses(out) == ["finished", "finished"]
    assert all("resuming from step" in log.read_text() for log in out.glob("trials/*/log.txt"))
    assert not list(out.glob("*ray*"))
    assert main(["train", "--config", str(out / "best.yaml"), "--out", "run"]) == 0
    assert best_score(Run(tmp_path / "run")) == pytest.approx(pd.read_csv(out / "trials.csv")["score"][0])
