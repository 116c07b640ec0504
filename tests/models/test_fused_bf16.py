"""The fused ResNet in bf16, block by block: no further from float32 than timm's modules in bf16 are."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

from embryo_dist.distributed.launch import launch
from embryo_dist.models.encoder import Encoder

pytest.importorskip("triton")

# Blocks, and the planes and side of their input. Two blocks cover what one hands back to the other.
CHAINS = {
    "stem": ([""], 3, 224),
    "stem and layer1": (["", "layer1.0"], 5, 75),
    "layer1": (["layer1.1", "layer1.2"], 256, 56),
    "layer2": (["layer1.2", "layer2.0"], 256, 27),
    "layer3": (["layer3.0", "layer3.1"], 512, 28),
    "layer4": (["layer4.0", "layer4.1"], 1024, 13),
}
CASES = [(chain, views, folded) for chain in CHAINS for views in (2, 32) for folded in (False, True)]


def timm_through(blocks, x):
    for block in blocks:
        x = block.maxpool(block.act1(block.bn1(block.conv1(x)))) if hasattr(block, "maxpool") else block(x)
    return x


def outcome(through, net, names, x, bf16):
    net = copy.deepcopy(net)
    x = (x.bfloat16() if bf16 else x.clone()).requires_grad_(names[0] != "")
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16 and through is timm_through):
        y = through([net.get_submodule(name) for name in names], x)
    torch.manual_seed(1)
    y.backward((torch.randn(y.shape, device=x.device) + 0.5).bfloat16().to(y.dtype))
    used = {name: value.grad for name, value in net.named_parameters() if value.grad is not None}
    return {
        "output": y.detach(),
        **({"input": x.grad} if x.requires_grad else {}),
        **used,
        **dict(net.named_buffers()),
    }


def errors(chain, views, folded, device, arithmetic=nullcontext):
    """For each output, gradient and buffer: our relative error, and timm's."""
    from embryo_dist.models.fused import resnet, units

    names, planes, side = CHAINS[chain]
    torch.manual_seed(0)
    with torch.device(device):
        encoder = Encoder("resnet50", planes if names[0] == "" else 3, 224)
        x = (torch.randn(views, planes, side, side) + 2 * torch.rand(planes, 1, 1)).relu().bfloat16().float()
    encoder.unfreeze("all")
    net = encoder.net.to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last)
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, 0.3, 0.2)
            nn.init.normal_(norm.bias, 0.2, 0.4)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = outcome(timm_through, net, names, x, False)
    with arithmetic(), mock.patch.object(units, "folds", lambda _, narrow, wide: folded and wide > narrow):
        both = [outcome(through, net, names, x, True) for through in (resnet.through, timm_through)]
    assert both[0].keys() == exact.keys()
    return {
        name: [
            float((found[name].double() - value).norm() / (value.double().norm() + 1e-9)) for found in both
        ]
        for name, value in exact.items()
    }


def assert_no_worse(errors):
    # Rounding opens and shuts ReLUs at random, so one tensor's error varies more than that of all.
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1] + 1e-6} == {}
    assert sum(pair[0] for pair in errors.values()) <= 1.1 * sum(pair[1] for pair in errors.values())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_a_gpu(case):
    assert_no_worse(errors(*case, "cuda"))


def interpreted(cases, _world):
    from embryo_dist.models.fused import kernels
    from tests.models.interpreting import allow_loops, bf16_as_on_a_gpu

    allow_loops()
    # The interpreter pays by the tile. Those of weights, which come from `fold_` kernels, must fit exactly.
    kernels._tiling = lambda kernel, _: (64 if kernel.__name__.startswith("fold_") else 1024, 64, 4, 1)
    for case in cases:
        yield errors(*case, "cpu", bf16_as_on_a_gpu)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("stem", 2, False), ("stem and layer1", 32, True)], id="some"),
        pytest.param(CASES, id="all", marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
)
def test_in_the_interpreter(cases, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Read at import, so this takes a new process.
    found = list(launch(interpreted, cases, 1, grouped=True))
    assert len(found) == len(cases)
    for each in found:
        assert_no_worse(each)
