"""The self-check on CPU ranks: the real kernels in Triton's interpreter, sound and with planted faults."""

import io
import itertools
import os
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import timm
import torch

from embryo_dist import train
from embryo_dist.data.augment import augment, draw_paya
from embryo_dist.data.loader import Loader
from embryo_dist.data.pixels import Resident
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.launch import launch
from embryo_dist.distributed.world import alone
from embryo_dist.errors import FastPathFailed
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.training.fast import choice as fast_path
from embryo_dist.training.fast import hardware
from embryo_dist.training.fast.self_check import fused_blocks
from tests.training.stepping import take_steps, tiny

pytest.importorskip("triton")

SIZE, BATCH = 24, 5


def small_resnet():
    torch.manual_seed(0)
    encoder = Encoder("test_resnet", 3, SIZE)
    blocks = timm.models.resnet.Bottleneck, (1, 1, 1, 1)
    encoder.net = timm.models.ResNet(*blocks, num_classes=0, channels=(64,) * 4)
    for norm in encoder.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):  # As in trained weights, most ReLUs are open.
            torch.nn.init.normal_(norm.weight, 0.3, 0.1)
            torch.nn.init.normal_(norm.bias, 0.3, 0.3)
    encoder.unfreeze("all")
    return encoder.to(memory_format=torch.channels_last)


def planted(fault, rank):
    from embryo_dist.models.fused import stem, units

    if fault == "the stem skips its ReLU, on one rank" and rank == 1:
        return mock.patch.object(stem.Stem, "repeats_relu", True)
    if fault == "sums stay on their rank":
        return mock.patch.object(units, "dist", mock.Mock())
    return ExitStack()


def interpret(rows):
    from embryo_dist.models.fused import kernels, units
    from tests.models.interpreting import allow_loops, bf16_as_on_a_gpu

    allow_loops()
    kernels._tiling = lambda kernel, _: (64 if kernel.__name__.startswith("fold_") else rows, 64, 4, 1)
    units.folds = lambda _, narrow, wide: wide > narrow
    return bf16_as_on_a_gpu()


def choices(cases, world):
    """For each case, what every rank chose and what the first one said."""
    hardware.fuses = lambda *_: True
    encoder, rows = small_resnet(), np.arange(BATCH)
    pixels = torch.randint(100, 200, (BATCH, SIZE, SIZE, 3), dtype=torch.uint8)
    batches = Loader(
        BatchSampler(BATCH, BATCH, BATCH, 1, 0, world), Resident(rows, pixels), rows, None, 2, draw_paya
    )
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    for fault, cache in cases:
        if fault:  # Each is in the stem, and the interpreter is slow.
            fast_path.fused_blocks = lambda *given: itertools.islice(fused_blocks(*given), 1)
            fast_path.whole_encoder = lambda *_: []
        os.environ["EMBRYO_DIST_CACHE"] = f"{cache}/{world.rank}"  # As on nodes that share no home.
        with planted(fault, world.rank), interpret(256), redirect_stdout(io.StringIO()) as said:
            chosen = fast_path.choose(tiny("data", "run", precision="bf16"), encoder, batches)
        torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
        yield {"chosen": world.all_gather(chosen.name), "said": said.getvalue()}


FAULTS = {
    "the stem skips its ReLU, on one rank": "on rank 1, in the stem, ",
    "sums stay on their rank": "in the stem, ",
}


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    caches = {fault: tmp_path_factory.mktemp("cache") for fault in (None, *FAULTS)}
    cases = {fault: (fault, cache) for fault, cache in caches.items()}
    cases["sound, again"] = cases[None]
    cases["faulty, again"] = cases["sums stay on their rank"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        return dict(zip(cases, launch(choices, list(cases.values()), 2), strict=True))


def test_sound_kernels_are_kept(chosen):
    assert "passed on a real batch" in chosen[None]["said"]
    assert chosen[None]["chosen"] == [fast_path.FUSED] * 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_sends_every_rank_back_to_timm_and_is_named(chosen, fault):
    assert chosen[fault]["chosen"] == ["timm's modules"] * 2
    assert FAULTS[fault] in chosen[fault]["said"] and "goes on without it" in chosen[fault]["said"]


def test_the_first_ranks_memory_decides_for_all(chosen):
    for case, name in (("sound, again", fast_path.FUSED), ("faulty, again", "timm's modules")):
        assert chosen[case]["chosen"] == [name] * 2
        assert "as remembered" in chosen[case]["said"] and "checking" not in chosen[case]["said"]


def with_and_without_the_correction(_, world):
    """This fault grows with the pixels that it is summed over, so it takes larger images."""
    encoder, images = small_resnet(), torch.rand(12, 3, 96, 96).contiguous(memory_format=torch.channels_last)
    for fault in (ExitStack(), mock.patch.object(torch.Tensor, "addmv_", lambda *_, **__: None)):
        with fault, interpret(4096):
            _, pair = itertools.islice(fused_blocks(encoder, images, len(images)), 2)
        yield {"fault": pair.fault}


def test_folded_layers_that_leave_the_mean_uncorrected_are_found(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    sound, faulty = launch(with_and_without_the_correction, None, 1, grouped=True)
    assert sound["fault"] is None
    assert faulty["fault"].startswith("in the stem and layer1.0, ")


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Puts other functions in the place of those that torch would compile."""
    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path / "cache"))
    wrong = {}
    monkeypatch.setattr(hardware, "compiled", lambda function: wrong.get(function, function))
    return wrong


def with_a_wrong_gradient(encoder, images):
    features = encoder(images)
    return 2 * features - features.detach()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({Encoder.forward: with_a_wrong_gradient}, "in block 1, "),
        ({Encoder.forward: lambda encoder, images: encoder(images) * torch.nan}, "in the features, "),
        ({augment: lambda *chunk: augment(*chunk).flip(-1)}, "the augmented views differ"),
    ],
    ids=["gradient", "nan", "augmentation"],
)
def test_a_miscompiled_step_gives_way_and_leaves_no_trace(
    compiler, wrong, cause, blob_shards, tmp_path, capsys
):
    compiler.update(wrong)
    for how in ("always", "never"):
        train(tiny(blob_shards, tmp_path / how, compile=how, epochs=1))
    assert cause in capsys.readouterr().out
    models = (load_model(Run(tmp_path / how).model_file).state_dict() for how in ("always", "never"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_other_shapes_are_checked_anew(compiler, blob_shards, tmp_path, capsys):
    config = tiny(blob_shards, tmp_path, compile="always")
    changes = [{}, {"temperature": 0.5}, {"batch_size": 6}, {"unfreeze": 2}, {"backbone": "cbr-large-tall"}]
    remembered = []
    for number, change in enumerate(changes):
        take_steps(replace(config, out=tmp_path / str(number), **change), alone(), 1)
        remembered.append("passed as remembered" in capsys.readouterr().out)
    assert remembered == [False, True, False, False, False]


def test_a_crash_in_the_check_asks_for_new_ranks(compiler, blob_shards, tmp_path):
    compiler[Encoder.forward] = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
    with pytest.raises(FastPathFailed, match="illegal memory access") as failure:
        take_steps(tiny(blob_shards, tmp_path / "run", compile="always"), alone(), 1)
    assert (failure.value.option, failure.value.value) == ("compile", "never")
