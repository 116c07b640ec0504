"""The fused ResNet against timm's modules: its very kernels, interpreted in float64 on CPU ranks."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist
from torch import nn

from embryo_dist.distributed.batchnorm import BatchCounts, make_global
from embryo_dist.distributed.launch import launch
from embryo_dist.models import fused
from embryo_dist.models.encoder import Encoder

pytest.importorskip("triton")

ALONE = {
    "plain": {"views": 3, "size": 26},
    "folded": {"views": 3, "size": 26, "folded": True},
    "two views of five planes": {"views": 2, "size": 35, "planes": 5},
    "frozen stem": {"views": 2, "size": 18, "planes": 1, "unfreeze": 4, "folded": True},
    "two trained stages": {"views": 3, "size": 18, "unfreeze": 2},
    "no gradients": {"views": 3, "size": 18, "gradients": False},
}
SHARED = {
    "uneven, and only one rank folds": {"shares": (3, 1), "folded": (True, False)},
    "a plain blank": {"shares": (3, 0), "folded": (True, False)},
    "a folded blank": {"shares": (0, 3), "folded": (True, False)},
}


def tiny_encoder(planes=3, unfreeze="all"):
    torch.manual_seed(0)
    encoder = Encoder("test_resnet", planes, 32)
    encoder.net = timm.models.ResNet(
        timm.models.resnet.Bottleneck, (2, 1, 1, 1), num_classes=0, in_chans=planes, channels=(64,) * 4
    )
    for norm in encoder.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(values, 0.5, 0.5)  # Some scales are negative.
            nn.init.uniform_(norm.running_var, 0.5, 2)
            norm.weight.data[0] = 0
    assert fused.fits(encoder)
    encoder.unfreeze(unfreeze)
    return encoder.to(torch.float64, memory_format=torch.channels_last)


def outcome(encode, encoder, images, directions):
    features = encode(encoder, images)[: len(directions)]
    if features.requires_grad:
        (features * directions).sum().backward()
    gradients = {name: value.grad for name, value in encoder.named_parameters() if value.grad is not None}
    return {"features": features.detach(), **dict(encoder.named_buffers())}, gradients


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    errors = [
        (found[name] - value).double().norm() / (value.double().norm() + 1e-3)
        for name, value in expected.items()
    ]
    return float(torch.stack(errors).max())


def fused_encode(folded):
    from embryo_dist.models.fused import resnet, units

    units.folds = lambda pixels, inputs, outputs: folded and outputs > 64
    return resnet.encode


def compare_alone(views, size, planes=3, unfreeze="all", folded=False, gradients=True):
    encoder = tiny_encoder(planes, unfreeze)
    batch = torch.rand(views, planes, size, size).double(), torch.randn(views, 256).double()
    with torch.set_grad_enabled(gradients):
        expected = outcome(Encoder.forward, copy.deepcopy(encoder), *batch)
        found = outcome(fused_encode(folded), encoder, *batch)
    return worst_error(found[0] | found[1], expected[0] | expected[1])


def compare_shared(rank, shares, folded):
    encoder = tiny_encoder()
    images, directions = torch.rand(sum(shares), 3, 18, 18).double(), torch.randn(sum(shares), 256).double()
    state, gradients = outcome(Encoder.forward, copy.deepcopy(encoder), images, directions)
    state["features"] = state["features"].split(shares)[rank]

    make_global(encoder, BatchCounts(shares[rank], sum(shares)))
    mine = images.split(shares)[rank] if shares[rank] else torch.zeros_like(images[:1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = outcome(fused_encode(folded[rank]), encoder, mine, directions.split(shares)[rank])
    for gradient in found[1].values():
        dist.all_reduce(gradient)
    errors = [None, None]
    dist.all_gather_object(errors, worst_error(found[0] | found[1], state | gradients))
    return errors, sum(event.name == "c10d::allreduce_" for event in profile.events())


def comparisons(_, world):
    from tests.models.interpreting import allow_loops

    allow_loops()
    alone = {name: compare_alone(**case) for name, case in list(ALONE.items())[world.rank :: 2]}
    both = [None, None]
    dist.all_gather_object(both, alone)
    yield both[0] | both[1] | {name: compare_shared(world.rank, **case) for name, case in SHARED.items()}


@pytest.fixture(scope="module")
def compared():
    """In new processes, since Triton reads its switch when it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        [results] = launch(comparisons, None, 2)
    return results


@pytest.mark.parametrize("case", ALONE)
def test_features_gradients_and_buffers_are_timms(compared, case):
    assert compared[case] < 1e-8


@pytest.mark.parametrize("case", SHARED)
def test_two_ranks_equal_one_batch_with_a_collective_each_way(compared, case):
    errors, collectives = compared[case]
    assert all(error < 1e-8 for error in errors)
    assert collectives == 2 * (1 + 5 * 3 + 4)


@pytest.mark.parametrize(
    ("backbone", "fits"),
    [
        *((name, True) for name in ("resnet26", "resnet50", "wide_resnet50_2", "resnext50_32x4d")),
        *((name, False) for name in ("resnet18", "resnet50d", "resnet50_gn", "seresnet50", "resnetblur50")),
        *((name, False) for name in ("res2net50_26w_4s", "resnetv2_50", "cbr-tiny")),
    ],
)
def test_only_plain_bottleneck_resnets_fit(backbone, fits):
    with torch.device("meta"):
        assert fused.fits(Encoder(backbone, 3, 224)) == fits
