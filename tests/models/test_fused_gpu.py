"""The fused ResNet in bf16, block by block: no further from float32 than timm's modules in bf16 are."""

import copy

import pytest
import torch
from torch import nn

from embryo_dist.models.encoder import Encoder

pytestmark = pytest.mark.gpu

# Blocks, and the planes and side of their input. Two blocks cover what one hands back to the other.
CHAINS = {
    "stem": ([""], 3, 224),
    "stem and layer1": (["", "layer1.0"], 5, 75),
    "layer1": (["layer1.1", "layer1.2"], 256, 56),
    "layer2": (["layer1.2", "layer2.0"], 256, 27),
    "layer3": (["layer3.0", "layer3.1"], 512, 28),
    "layer4": (["layer4.0", "layer4.1"], 1024, 13),
}


def timm_through(blocks, x):
    for block in blocks:
        x = block.maxpool(block.act1(block.bn1(block.conv1(x)))) if hasattr(block, "maxpool") else block(x)
    return x


def outcome(through, net, names, x, bf16):
    net = copy.deepcopy(net)
    x = (x.bfloat16() if bf16 else x.clone()).requires_grad_(names[0] != "")
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16 and through is timm_through):
        y = through([net.get_submodule(name) for name in names], x)
    torch.manual_seed(1)
    y.backward((torch.randn(y.shape, device="cuda") + 0.5).bfloat16().to(y.dtype))
    used = {name: value.grad for name, value in net.named_parameters() if value.grad is not None}
    return {
        "output": y.detach(),
        **({"input": x.grad} if x.requires_grad else {}),
        **used,
        **dict(net.named_buffers()),
    }


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("views", [2, 32])
@pytest.mark.parametrize("chain", CHAINS)
def test_error_is_no_worse_than_timms(chain, views, folded, monkeypatch):
    from embryo_dist.models.fused import resnet, units

    monkeypatch.setattr(units, "folds", lambda pixels, inputs, outputs: folded and outputs > inputs)
    names, planes, side = CHAINS[chain]
    torch.manual_seed(0)
    with torch.device("cuda"):
        encoder = Encoder("resnet50", planes if names[0] == "" else 3, 224)
        x = (torch.randn(views, planes, side, side) + 2 * torch.rand(planes, 1, 1)).relu().bfloat16().float()
    encoder.unfreeze("all")
    net, x = (
        encoder.net.to(memory_format=torch.channels_last),
        x.contiguous(memory_format=torch.channels_last),
    )
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight, 0.3, 0.2)
            nn.init.normal_(norm.bias, 0.2, 0.4)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = outcome(timm_through, net, names, x, False)
    stock, ours = (outcome(through, net, names, x, True) for through in (timm_through, resnet.through))
    assert ours.keys() == exact.keys()
    errors = {
        name: [
            float((found[name].double() - value).norm() / (value.double().norm() + 1e-9))
            for found in (ours, stock)
        ]
        for name, value in exact.items()
    }
    # Rounding opens and shuts ReLUs at random, so one tensor's error varies more than that of all.
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1] + 1e-6} == {}
    assert sum(pair[0] for pair in errors.values()) <= 1.1 * sum(pair[1] for pair in errors.values())
    print(chain, views, folded, [sum(pair[i] for pair in errors.values()) for i in (0, 1)], errors["output"])
