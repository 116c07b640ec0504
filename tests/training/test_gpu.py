"""The fast path, on a real GPU: `make test-gpu`."""

from dataclasses import replace

import pytest
import torch

from embryo_dist import (
    CompareConfig,
    DemoConfig,
    DoctorConfig,
    EvaluateConfig,
    PredictConfig,
    TrainConfig,
    UserError,
    compare,
    demo,
    doctor,
    evaluate,
    predict,
    train,
)
from embryo_dist.distributed.gpus import SHARE_VARIABLE
from embryo_dist.distributed.world import alone
from embryo_dist.methods.losses import supcon
from embryo_dist.runs import Run
from embryo_dist.synthetic.cohort import PATTERN
from embryo_dist.tables import read_table
from embryo_dist.training.fast.self_check import FALLS_BACK
from embryo_dist.training.train import epochs
from tests import packing
from tests.training.stepping import on_ranks, take_steps, tiny
from tests.training.test_resume import abandon_after

pytestmark = pytest.mark.gpu


@pytest.fixture
def ranks(monkeypatch):
    """A rank for each GPU, or two that share the only one."""
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv(SHARE_VARIABLE, "1")
    return max(torch.cuda.device_count(), 2)


def update(outcome):
    return torch.cat(
        [
            (outcome["weights"][name] - start).flatten()
            for name, start in outcome["start"].items()
            if start.ndim > 1
        ]
    )


def assert_same_training(found, expected, tolerance=0.05):
    torch.testing.assert_close(found["losses"], expected["losses"], rtol=0, atol=tolerance / 5)
    assert (update(found) - update(expected)).norm() < tolerance * update(expected).norm()
    for name in (name for name in found["weights"] if name.endswith("num_batches_tracked")):
        assert found["weights"][name] == expected["weights"][name]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "adam", "lr": 1e-6},
        {"method": "ce", "unfreeze": 2},
        {"method": "simclr", "head": "kmeans", "stream": "always"},
        {"chunk_size": 3, "head": "rff"},
    ],
    ids=str,
)
def test_captured_and_eager_steps_agree(options, blob_shards, tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    config = tiny(blob_shards, tmp_path, **{"optimizer": "sgd", "lr": 1e-5} | options)
    captured, eager = (take_steps(replace(config, cuda_graph=graph), alone(), 10) for graph in (True, False))
    assert len(replays) == 8
    assert_same_training(captured, eager)


def test_nccl_ranks_agree_with_one_process_under_each_engine(ranks, blob_shards, tmp_path, capfd):
    config = tiny(blob_shards, tmp_path / "alone", optimizer="sgd", lr=1e-5, epochs=3)
    expected = take_steps(replace(config, cuda_graph=False), alone(), 16)
    changes = {
        "captured": {},
        "compiled": {"compile": "always"},
        "zero2": {"engine": "zero2"},
        "zero3": {"engine": "zero3"},
    }
    cases = {name: (replace(config, **change), 16, torch.float32) for name, change in changes.items()}
    for outcomes in on_ranks(cases, ranks, tmp_path).values():
        assert_same_training(outcomes[0], expected, tolerance=0.1)
    assert FALLS_BACK not in capfd.readouterr().out


@pytest.mark.parametrize("options", [{}, {"unfreeze": 2}, {"chunk_size": 8}], ids=str)
def test_fused_kernels_train_as_the_plain_encoder_does(options, ranks, tmp_path, capfd):
    shards = packing.blobs(tmp_path / "shards", (256, 0, 0), size=96)
    usual = {"backbone": "resnet26", "pretrained": False, "batch_size": 16, "optimizer": "sgd", "lr": 1e-5}
    config = tiny(shards, tmp_path / "run", **usual | options)
    exact, plain, fused = (
        take_steps(replace(config, precision=precision, fused=fuses), alone(), 16)
        for precision, fuses in (("fp32", False), ("bf16", False), ("bf16", True))
    )
    cases = {"nccl": (replace(config, precision="bf16", fused=True), 16, torch.float32)}
    shared = on_ranks(cases, ranks, tmp_path)["nccl"][0]
    for found in (fused, shared):
        assert (update(found) - update(exact)).norm() < 1.5 * (update(plain) - update(exact)).norm()
    assert FALLS_BACK not in capfd.readouterr().out


@pytest.mark.essential
@pytest.mark.parametrize("each", [16, 32], ids=["plain", "folded"])
def test_the_default_step_on_several_ranks_goes_past_a_validation_and_a_checkpoint(
    each, ranks, tmp_path, capfd
):
    """ResNet-50 in bf16, fused and captured, with global BatchNorm and Adam, beside one rank in fp32."""
    batch = each * ranks
    shards = packing.blobs(tmp_path / "shards", (7 * batch, 32, 32), size=224)
    usual = {"pretrained": False, "lr": 1e-5, "epochs": 5, "batch_size": batch, "wandb": "disabled"}
    default = TrainConfig(data=shards, out=tmp_path / "default", devices=ranks, checkpoint_every=15, **usual)
    abandon_after(default, 3)
    assert train(default)["test"]["auc"] > 0.9
    said = capfd.readouterr().out
    assert "the fused encoder passed" in said and "resuming from step" in said
    assert "the CUDA graph repeats the eager step" in said and FALLS_BACK not in said

    plain = replace(default, out=tmp_path / "plain", devices=1, precision="fp32", cuda_graph=False)
    list(epochs(plain))
    losses = ([line["loss"] for line in Run(run.out).metrics() if "loss" in line] for run in (default, plain))
    assert next(losses) == pytest.approx(next(losses), abs=0.1)


@pytest.mark.essential
def test_the_self_check_finds_a_planted_fault_and_peak_memory_is_each_runs_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path))
    monkeypatch.setattr("embryo_dist.models.fused.stem.Stem.repeats_relu", True)
    shards = packing.blobs(tmp_path / "shards", (32, 0, 0), size=64)
    torch.empty(2**32, dtype=torch.uint8, device="cuda")
    options = {"backbone": "resnet26", "pretrained": False, "precision": "bf16", "devices": 1}
    list(epochs(tiny(shards, tmp_path / "run", **options)))
    assert "the fused encoder failed on a real batch (on rank 0, in the stem" in capsys.readouterr().out
    assert Run(tmp_path / "run").metrics()[0]["gpu_memory_gib"] < 4


def test_doctor_runs_the_default_step(ranks):
    findings = doctor(DoctorConfig(devices=ranks))
    checks = [finding.verdict for finding in findings if finding.subject == "self-check"]
    assert checks == ["ok"] * 3  # The kernels on one rank and on all, and the graph's collectives.
    assert sum(finding.subject == "training" for finding in findings) == 2


def test_a_run_resumes_and_learns_in_bf16(blob_shards, tmp_path):
    config = tiny(blob_shards, tmp_path, epochs=4, precision="auto", devices=1, checkpoint_every=5)
    abandon_after(config, 2)
    assert train(config)["test"]["auc"] > 0.95
    assert [line["step"] for line in Run(tmp_path).metrics() if "gpu_memory_gib" in line] == [6, 12, 18, 24]


def test_one_rank_of_eight_needs_under_a_gibibyte_for_the_loss_of_32768_views():
    outputs, labels = (
        torch.randn(32768, 128, device="cuda", requires_grad=True),
        torch.arange(32768, device="cuda"),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    supcon(outputs, labels // 2, slice(4096, 8192), temperature=0.1, classes=16384).backward()
    peak = (torch.cuda.max_memory_allocated() - before) / 2**30
    print(f"the loss needs {peak:.2f} GiB")
    assert peak < 1


def test_running_out_of_memory_names_the_option_that_mends_it(tmp_path):
    shards = packing.blobs(tmp_path / "shards", (512, 0, 0), size=128)
    config = tiny(shards, tmp_path / "whole", batch_size=512, epochs=1, devices=1)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**32 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(UserError, match="--chunk-size 256"):
            list(epochs(config))
        assert len(list(epochs(replace(config, out=tmp_path / "chunked", chunk_size=32)))) == 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_other_commands_run_on_a_gpu(tmp_path):
    demo(DemoConfig(out=tmp_path, patients=80, epochs=2, wandb="disabled"))
    run, frames = Run(tmp_path / "run"), {"images": tmp_path / "frames", "pattern": PATTERN}
    scores = predict(
        PredictConfig(runs=(run.folder,), out=tmp_path / "scores.csv", gradcam=tmp_path / "maps", **frames)
    )
    expected = read_table(run.predictions_file).set_index("embryo")["score"].astype(float)
    assert list(scores.set_index("embryo")["score"][expected.index]) == pytest.approx(
        list(expected), abs=1e-3
    )
    assert evaluate(EvaluateConfig(runs=(run.folder,)))["test"]["auc"] == run.results()["test"]["auc"]
    compare(CompareConfig(runs=(run.folder, run.folder), out=tmp_path / "compared", texture_window=7))
    assert not read_table(tmp_path / "compared" / "sensitivity.csv")["median_difference"].astype(float).any()
