"""For a given batch size, the number of ranks and the engine change the speed and not the mathematics."""

import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import NTXentLoss, SupConLoss

from embryo_dist.distributed import zero
from embryo_dist.distributed.launch import launch
from embryo_dist.distributed.world import alone
from embryo_dist.training.plan import plan
from embryo_dist.training.setup import make_spec, setup
from embryo_dist.training.stages import first_stage
from tests import packing
from tests.training.stepping import default_dtype, on_ranks, take_steps, tiny

EXACT = {
    "even": {"batch_size": 6},
    "uneven": {"batch_size": 7},
    "idle rank": {"batch_size": 2},
    "simclr": {"batch_size": 5, "method": "simclr"},
    "ce": {"batch_size": 7, "method": "ce"},
    "kmeans": {"batch_size": 5, "head": "kmeans"},
    "rff, frozen blocks": {"batch_size": 5, "head": "rff", "unfreeze": 2},
    "chunks": {"batch_size": 9, "chunk_size": 4},
    "fused activation": {"batch_size": 5, "backbone": "test_efficientnet", "pretrained": False},
}
ZERO = {
    "zero1": {"engine": "zero1"},
    "zero2": {"engine": "zero2"},
    "zero3": {"engine": "zero3"},
    "zero1 chunks": {"engine": "zero1", "chunk_size": 4},
    "zero2 chunks": {"engine": "zero2", "chunk_size": 4},
    "zero3 chunks, frozen blocks": {"engine": "zero3", "chunk_size": 4, "unfreeze": 2},
    "zero3 bf16": {"engine": "zero3", "precision": "bf16", "batch_size": 2},
}


@pytest.fixture(scope="module")
def sgd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    shards = packing.blobs(folder / "shards", (24, 4, 4), size=16)
    return lambda name, **options: tiny(shards, folder / name, optimizer="sgd", lr=1e-3, **options)


@pytest.fixture(scope="module")
def single(sgd):
    with default_dtype(torch.float64):
        return {name: take_steps(sgd(name, **options), alone(), 1) for name, options in EXACT.items()}


@pytest.fixture(scope="module")
def shared(sgd, tmp_path_factory):
    outcomes = {}
    for ranks in (1, 2, 3):
        cases = {name: (sgd(name, **options), 1, torch.float64) for name, options in EXACT.items()}
        if ranks == 2:
            for name, options in ZERO.items():
                config = sgd(name, **{"batch_size": 7} | options)
                cases[name] = config, 3, torch.float32
                cases[f"ddp for {name}"] = replace(config, engine="ddp"), 3, torch.float32
            cases["local"] = sgd("local", batch_size=6, batchnorm="local"), 1, torch.float64
        outcomes[ranks] = on_ranks(cases, ranks, tmp_path_factory.mktemp(f"on-{ranks}"))
    return outcomes


@pytest.mark.parametrize("name", ["uneven", "simclr", "ce", "chunks"])
def test_one_process_equals_plain_torch(name, sgd, single):
    config = sgd(f"plain {name}", **EXACT[name])
    with default_dtype(torch.float64), setup(job := plan(config), alone()) as encoder:
        spec = make_spec(job, encoder, alone())
        inputs, labels = next(spec.batches(range(1)))
        chunks = spec.transform(*inputs).split(2 * (config.chunk_size or config.batch_size))
        oracle = {"supcon": SupConLoss(0.1), "simclr": NTXentLoss(0.1), "ce": F.cross_entropy}[config.method]
        loss = oracle(torch.cat([spec.network(chunk) for chunk in chunks]), labels[:, 0])
        loss.backward()
    gradients = {f"momentum_buffer/{key}": value.grad for key, value in spec.network.named_parameters()}
    torch.testing.assert_close(single[name]["losses"][0], loss.detach())
    torch.testing.assert_close(single[name]["moments"], gradients, rtol=1e-9, atol=1e-10)
    for key, buffer in spec.network.named_buffers():
        torch.testing.assert_close(single[name]["weights"][key], buffer)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", EXACT)
def test_gradients_and_buffers_equal_one_process(name, ranks, single, shared):
    assert any(gradient.abs().max() > 1e-4 for gradient in single[name]["moments"].values())
    for outcome in shared[ranks][name]:
        torch.testing.assert_close(outcome, single[name], rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", ZERO)
def test_zero_gives_the_weights_of_ddp(name, shared):
    expected = shared[2][f"ddp for {name}"][0]
    assert torch.cat([moment.flatten() for moment in expected["moments"].values()]).norm() > 1  # No clipping.
    for outcome in shared[2][name]:
        torch.testing.assert_close(outcome, expected, rtol=1e-4, atol=1e-5)


def test_local_batchnorm_is_the_exception_yet_ranks_agree(single, shared):
    first, second = shared[2]["local"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert abs(first["losses"][0] - single["even"]["losses"][0]) > 1e-3


def test_cached_gradients_equal_uncached_ones_without_batch_statistics(sgd):
    options = {"backbone": "test_convnext", "pretrained": False, "batch_size": 7}
    shards = packing.blobs(sgd("larger").out, (8, 0, 0))
    with default_dtype(torch.float64):
        uncached, cached = (
            take_steps(replace(sgd(f"cache {size}", chunk_size=size, **options), data=shards), alone(), 1)
            for size in (None, 3)
        )
    torch.testing.assert_close(cached, uncached, rtol=1e-8, atol=1e-10)


@pytest.mark.slow
def test_a_compiled_encoder_keeps_global_statistics(sgd, tmp_path, capfd):
    cases = {how: (sgd(how, batch_size=7, compile=how), 2, torch.float32) for how in ("always", "never")}
    torch.testing.assert_close(*on_ranks(cases, 2, tmp_path).values(), rtol=1e-3, atol=1e-4)
    assert "the compiled encoder passed" in capfd.readouterr().out


def whole_tensors_alive(config, world):
    """The most whole tensors that a rank holds at once, of those that ZeRO gathers for it."""
    alive, most = weakref.WeakValueDictionary(), 0

    def counted(gather):
        def gathered(*arguments):
            nonlocal most
            tensor = gather(*arguments)
            alive[id(tensor)] = tensor
            most = max(most, len(alive))
            return tensor

        return gathered

    zero.ZeRO.moment, zero._Gathered.__getitem__ = map(
        counted, (zero.ZeRO.moment, zero._Gathered.__getitem__)
    )
    list(first_stage(plan(config, world.size), world))
    yield {"most": world.all_gather(most)}


def test_zero_validates_and_saves_a_tensor_at_a_time(sgd):
    (found,) = launch(whole_tensors_alive, sgd("gathered", engine="zero3", checkpoint_every=2), 2)
    assert all(0 < most <= 3 for most in found["most"])
