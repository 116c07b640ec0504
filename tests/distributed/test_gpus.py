"""A node whose GPUs torch cannot use, and what NCCL is told. Neither needs a GPU."""

import os

import pytest
import torch

from embryo_dist import DoctorConfig, UserError, doctor, train
from embryo_dist.distributed import gpus, world
from embryo_dist.distributed.launch import count_devices
from embryo_dist.tune.devices import this_machine
from tests.training.stepping import tiny


@pytest.fixture
def node(monkeypatch, tmp_path):
    def node(driver="535.104.05", cuda="13.0", listed=8, usable=False):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}; echo {driver}")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: listed)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)

    return node


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ("535.104.05", r"built for CUDA 13\.0, .* driver 535\.104\.05: install torch's build for CUDA 12"),
        ("470.57.02", "have the driver updated to 580"),
        ("580.65.06", "have the node checked"),
        ("", "for the CUDA version that the driver supports"),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused(node, driver, message, blob_shards, tmp_path):
    node(driver)
    with pytest.raises(UserError, match=message):
        train(tiny(blob_shards, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_sweeps_torchruns_ranks_and_doctor_refuse_them_too(node, capsys):
    node()
    for attempt in (this_machine, lambda: world._device(0)):
        with pytest.raises(UserError, match="driver 535"):
            attempt()
    with pytest.raises(UserError, match="fixed: devices"):
        doctor(DoctorConfig())
    assert "driver 535" in capsys.readouterr().out


def test_a_build_for_cpus_is_refused_only_where_slurm_gave_gpus(node, monkeypatch):
    node(cuda=None, listed=0)
    assert count_devices(None) == 1
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    with pytest.raises(UserError, match="built for CPUs only"):
        count_devices(None)


@pytest.fixture
def one_gpu(node, monkeypatch):
    node(listed=1, usable=True)
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "0"})
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


def test_nccl_gets_safe_defaults_that_the_user_can_override(one_gpu):
    world._device(0)
    assert (os.environ["NCCL_GRAPH_REGISTER"], os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"]) == ("0", "1")
    os.environ["NCCL_GRAPH_REGISTER"] = "1"
    world._device(0)
    assert os.environ["NCCL_GRAPH_REGISTER"] == "1"


@pytest.mark.parametrize(
    ("nccl", "name", "value"),
    [((2, 30, 7), "NCCL_MULTI_RANK_GPU_ENABLE", "1"), ((2, 28, 9), "NCCL_HOSTID", "rank-1")],
)
def test_ranks_share_a_gpu_only_when_asked_to(one_gpu, nccl, name, value, monkeypatch):
    with pytest.raises(UserError, match="only 1 GPUs"):
        count_devices(2)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: nccl)
    os.environ.update({gpus.SHARE_VARIABLE: "1", "LOCAL_RANK": "1"})
    assert count_devices(2) == 2
    assert world._device(1) == torch.device("cuda", 0)
    assert os.environ[name] == value
