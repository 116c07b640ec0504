"""What surrounds the CUDA graph, on CPU ranks. A stand-in takes the place of the graph itself."""

import importlib
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from embryo_dist import UserError
from embryo_dist.distributed.world import alone
from embryo_dist.runs import Run
from embryo_dist.training import trainer
from embryo_dist.training.plan import plan
from embryo_dist.training.stages import first_stage
from tests.training.stepping import tiny

training = importlib.import_module("embryo_dist.training.train")


class Graph:
    """Its capture runs the step, and its replay does nothing."""

    alive = 0

    def __init__(self):
        Graph.alive += 1

    def replay(self):
        pass

    def reset(self):
        Graph.alive -= 1


def stand_in(patch, fails):
    @contextmanager
    def capture(*_, **__):
        yield
        if fails:
            try:
                raise RuntimeError("operation not permitted\nwhen stream is capturing")
            finally:
                raise RuntimeError("operation failed due to a previous error")

    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cuda, "graph", capture)
    patch.setattr(torch.cuda, "current_stream", lambda: None)
    patch.setattr(trainer, "captures", lambda execution, _: execution.cuda_graph)


def failing_on_the_last_rank(job, world):
    with pytest.MonkeyPatch.context() as patch:
        stand_in(patch, fails=world.rank == world.size - 1)
        yield from first_stage(job, world)


@pytest.fixture
def config(blob_shards, tmp_path):
    return tiny(blob_shards, tmp_path / "run", optimizer="sgd", epochs=3)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_failed_capture_restarts_the_ranks_without_the_graph(config, devices, capfd):
    lines = list(training._tracked(failing_on_the_last_rank, plan(replace(config, devices=devices))))
    cause = f"failed on rank {devices - 1} (RuntimeError: operation not permitted when stream is capturing)"
    assert cause in capfd.readouterr().out
    assert [line["step"] for line in lines] == [6, 6, 12, 12, 18, 18]
    assert [line["step"] for line in Run(config.out).metrics()] == [6, 6, 12, 12, 18, 18]
    assert not Run(config.out).config().cuda_graph


def test_under_torchrun_the_switch_is_named(config, monkeypatch):
    monkeypatch.setattr(training, "is_rank", lambda: True)
    with pytest.raises(UserError, match="run the same command with --no-cuda-graph"):
        list(training._tracked(failing_on_the_last_rank, plan(config)))


def test_the_graph_is_gone_before_an_error_leaves_the_loop(config, monkeypatch):
    stand_in(monkeypatch, fails=False)
    monkeypatch.setattr(Graph, "alive", 0)
    lines = first_stage(plan(config), alone())
    next(lines)
    assert Graph.alive == 1
    with pytest.raises(
        OSError
    ) as kept:  # Its traceback holds the loop's frames, as at the interpreter's exit.
        lines.throw(OSError())
    assert kept.tb and Graph.alive == 0
