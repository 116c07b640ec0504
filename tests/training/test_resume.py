"""However a run is stopped, the same command carries on as if nothing had happened."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from embryo_dist import UserError, train
from embryo_dist.distributed.launch import launch
from embryo_dist.errors import Interrupted
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.training import checkpoint
from embryo_dist.training.plan import plan
from embryo_dist.training.stages import first_stage
from embryo_dist.training.train import epochs
from tests import packing
from tests.training.stepping import command, tiny, under_torchrun


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return packing.blobs(tmp_path_factory.mktemp("shards"), (40, 20, 8), size=16)


@pytest.fixture(scope="module")
def unbroken(shards, tmp_path_factory):
    config = tiny(shards, tmp_path_factory.mktemp("unbroken"), epochs=4, checkpoint_every=3)
    train(config)
    return config


def assert_same_run(found, expected):
    def history(run):
        return [[line.get(key) for key in ("step", "loss", "val_auc", "kept")] for line in run.metrics()]

    found, expected = Run(found.out), Run(expected.out)
    weights = [load_model(run.model_file).state_dict() for run in (found, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert history(found) == history(expected)


def abandon_after(config, epoch):
    with closing(epochs(config)) as lines:
        next(line for line in lines if line["epoch"] == epoch)
    return sorted(Run(config.out).checkpoints.iterdir())


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.002)


def start(config):
    """Returns the command's process, with its ranks, once it has saved something new."""

    def saved():
        return set(Run(config.out).checkpoints.glob("step-*"))

    before = saved()
    process = subprocess.Popen(command(config), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: saved() - before, process)
    return process, psutil.Process(process.pid).children()


def gone(ranks):
    def alive(rank):
        try:
            return rank.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, ranks))


def test_it_resumes_mid_epoch_and_prunes(unbroken, tmp_path, capsys):
    config = replace(unbroken, out=tmp_path)
    assert len(abandon_after(config, 2)) == 2
    train(config)
    assert "resuming from step 9" in capsys.readouterr().out
    assert_same_run(config, unbroken)


def test_it_resumes_in_the_second_stage(unbroken, tmp_path, capsys):
    config = replace(unbroken, out=tmp_path)
    list(epochs(config))
    train(config)
    assert "resuming from step 20" in capsys.readouterr().out
    assert_same_run(config, unbroken)


def test_patience_carries_over(unbroken, tmp_path):
    whole, broken = (replace(unbroken, out=tmp_path / name, epochs=30, patience=3) for name in "ab")
    last = list(epochs(whole))[-1]["epoch"]
    abandon_after(broken, last - 1)
    assert list(epochs(broken))[-1]["epoch"] == last < 30


def test_a_signal_saves_and_stops(unbroken, tmp_path):
    config = replace(unbroken, out=tmp_path, checkpoint_every=None)
    with pytest.raises(Interrupted, match="step 5"):
        for _ in epochs(config):
            os.kill(os.getpid(), signal.SIGTERM)
    train(config)
    assert_same_run(config, unbroken)


def test_a_damaged_checkpoint_is_passed_over(unbroken, tmp_path, capsys):
    config = replace(unbroken, out=tmp_path / "run")
    _, newest = abandon_after(config, 2)
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    older, _ = sorted(shutil.copytree(newest.parent, tmp_path / "both").iterdir())
    train(config)
    assert "is damaged, and is passed over\nresuming from step 6" in capsys.readouterr().out
    assert_same_run(config, unbroken)

    older.write_bytes(older.read_bytes()[:1000])
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoint.load_newest(older.parent)


def test_a_disk_with_no_room_keeps_the_last_checkpoint(unbroken, tmp_path):
    config = replace(unbroken, out=tmp_path)
    files, limits = abandon_after(config, 2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (files[0].stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="step-000000012"):
            train(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(Run(tmp_path).checkpoints.iterdir()) == files
    train(config)
    assert_same_run(config, unbroken)


def test_two_jobs_cannot_share_a_folder(unbroken, tmp_path):
    config = replace(unbroken, out=tmp_path)
    with closing(epochs(config)) as first:
        next(first)
        with pytest.raises(UserError, match="Another job"):
            train(config)
        assert len(Run(tmp_path).metrics()) == 2


def take_turns(turns, world):
    """Take a run to the end of each given epoch, where the checkpoint from the step before is left."""
    for config, epoch in turns:
        with closing(first_stage(plan(config, world.size), world)) as lines:
            yield next(line for line in lines if "kept" in line and line["epoch"] == epoch)


def test_other_ranks_and_engines_take_the_same_next_steps(tmp_path):
    shards = packing.blobs(tmp_path / "shards", (15, 0, 0), size=16)
    whole, broken = (
        tiny(shards, tmp_path / name, epochs=9, batch_size=7, lr=1e-6, checkpoint_every=1) for name in "ab"
    )
    abandon_after(whole, 7)
    engines = ["ddp", "zero1", "zero3", "zero2"]
    on_two = [(replace(broken, engine=engine), epoch) for epoch, engine in enumerate(engines, 2)]
    for ranks, turns in ((2, on_two), (3, [(broken, 6)]), (1, [(broken, 7)])):
        list(launch(take_turns, turns, ranks))
    found, expected = (checkpoint.load_newest(Run(config.out).checkpoints) for config in (broken, whole))
    assert found.state.step == expected.state.step == 13
    losses = [
        [line["loss"] for line in Run(config.out).metrics() if "loss" in line] for config in (broken, whole)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    for name in ("exp_avg/head.0.weight", "exp_avg_sq/encoder.net.blocks.1.0.weight"):
        assert (found.moments[name] - expected.moments[name]).norm() < 0.02 * expected.moments[name].norm()
    # Thirteen steps move a weight by up to 13e-6.
    assert (found.weights["head.0.weight"] - expected.weights["head.0.weight"]).abs().mean() < 1e-7


def test_killing_a_rank_or_the_command_loses_nothing_on_two_ranks(unbroken, tmp_path):
    whole, broken = (
        replace(unbroken, out=tmp_path / name, devices=2, epochs=12, patience=99) for name in "ab"
    )
    train(whole)

    process, ranks = start(broken)
    ranks[1].kill()
    assert "Rank 1 was ended by SIGKILL" in process.communicate(timeout=120)[1]
    assert process.returncode == 1 and gone(ranks)

    process, ranks = start(broken)
    process.kill()
    process.communicate()
    wait_for(lambda: gone(ranks))

    process, ranks = start(broken)
    process.send_signal(signal.SIGUSR1)
    assert "and saved" in process.communicate(timeout=120)[1]
    assert process.returncode == 75 and gone(ranks)

    train(broken)
    assert_same_run(broken, whole)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("devices", [1, 2])
def test_twenty_kills_at_random_moments(devices, unbroken, tmp_path):
    options = {"devices": devices, "epochs": 40, "patience": 99, "checkpoint_every": 1}
    whole, broken = (replace(unbroken, out=tmp_path / name, **options) for name in "ab")
    train(whole)
    moments, folder, during_a_save = random.Random(0), Run(broken.out).checkpoints, 0
    for kill in range(20):
        process, ranks = start(broken)
        time.sleep(moments.uniform(0, 0.2))
        if kill % 2:
            wait_for(lambda: any(folder.glob(".*.partial")), process)
        for victim in (*ranks, process):
            victim.kill()
        process.communicate()
        wait_for(lambda ranks=ranks: gone(ranks))
        during_a_save += any(folder.glob(".*.partial"))
    train(broken)
    assert during_a_save
    assert_same_run(broken, whole)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_fifty_launches_all_exit_cleanly(tmp_path):
    shards = packing.blobs(tmp_path / "shards", (8, 0, 0), size=16)
    for number in range(50):
        config = tiny(shards, tmp_path / str(number), epochs=1, devices=2)
        done = subprocess.run(
            under_torchrun(config) if number % 5 else command(config), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
