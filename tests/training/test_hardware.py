"""Which fast path a GPU would take. The choice needs none."""

import pytest
import torch

from embryo_dist.models.encoder import Encoder
from embryo_dist.training.fast import hardware
from tests.training.stepping import tiny

pytest.importorskip("triton")

GPU = torch.device("cuda")


@pytest.fixture
def node(tmp_path, monkeypatch):
    """One with bf16, a compiler and Python's headers."""
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(hardware.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setenv("CC", "cc")
    return tmp_path


def fuses(backbone="resnet50", device=GPU, **options):
    with torch.device("meta"):
        encoder = Encoder(backbone, 3, 224)
    return hardware.fuses(tiny("data", "run", **{"precision": "auto"} | options), device, encoder)


def test_the_fused_kernels_are_tried_by_default_where_they_suit(node):
    assert fuses() and fuses(devices=8)
    assert not fuses(fused=False)
    assert not fuses(precision="fp32")
    assert not fuses(engine="zero2")
    assert not fuses(backbone="resnet18")
    assert not fuses(device=torch.device("cpu"), precision="bf16")


def test_a_node_without_headers_trains_without_triton(node):
    assert hardware.compiles(tiny("data", "run"), GPU, views=10**6)
    (node / "Python.h").unlink()
    assert not fuses() and not hardware.compiles(tiny("data", "run"), GPU, views=10**6)
