"""The fast path, on a real GPU: `make test-gpu`."""

from dataclasses import replace

import pytest
import torch

from embryo_dist import (
    CompareConfig,
    DemoConfig,
    EvaluateConfig,
    PredictConfig,
    UserError,
    compare,
    demo,
    evaluate,
    predict,
    train,
)
from embryo_dist.cli import main
from embryo_dist.distributed.world import alone
from embryo_dist.runs import Run
from embryo_dist.synthetic.cohort import PATTERN
from embryo_dist.tables import read_table
from embryo_dist.training.losses import supcon
from embryo_dist.training.train import epochs
from tests import packing
from tests.training.stepping import on_ranks, take_steps, tiny
from tests.training.test_resume import abandon_after

pytestmark = pytest.mark.gpu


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


def test_nccl_ranks_agree_with_one_process_under_each_engine(blob_shards, tmp_path, capfd):
    config = tiny(blob_shards, tmp_path / "alone", optimizer="sgd", lr=1e-5, epochs=3)
    expected = take_steps(replace(config, cuda_graph=False), alone(), 16)
    changes = {
        "captured": {},
        "compiled": {"compile": "always"},
        "zero2": {"engine": "zero2"},
        "zero3": {"engine": "zero3"},
    }
    cases = {name: (replace(config, **change), 16, torch.float32) for name, change in changes.items()}
    for outcomes in on_ranks(cases, torch.cuda.device_count(), tmp_path).values():
        assert_same_training(outcomes[0], expected, tolerance=0.1)
    assert "goes on without it" not in capfd.readouterr().out


@pytest.mark.parametrize("options", [{}, {"unfreeze": 2}, {"chunk_size": 8}], ids=str)
def test_fused_kernels_train_as_the_plain_encoder_does(options, tmp_path):
    shards = packing.blobs(tmp_path / "shards", (256, 0, 0), size=96)
    usual = {"backbone": "resnet26", "pretrained": False, "batch_size": 16, "optimizer": "sgd", "lr": 1e-5}
    config = tiny(shards, tmp_path / "run", **usual | options)
    exact, plain, fused = (
        take_steps(replace(config, precision=precision, fused=fuses), alone(), 16)
        for precision, fuses in (("fp32", False), ("bf16", False), ("bf16", True))
    )
    cases = {"nccl": (replace(config, precision="bf16", fused=True), 16, torch.float32)}
    shared = on_ranks(cases, torch.cuda.device_count(), tmp_path)["nccl"][0]
    for found in (fused, shared):
        assert (update(found) - update(exact)).norm() < 1.5 * (update(plain) - update(exact)).norm()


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
    assert main(["doctor"]) == 0
