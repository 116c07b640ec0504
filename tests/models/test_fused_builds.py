"""Every kernel of a ResNet-50's step compiles for the GPUs of a DGX, with no GPU at hand."""

from types import SimpleNamespace

import pytest
import torch

from embryo_dist.models.encoder import Encoder

triton = pytest.importorskip("triton")

SHARED_MEMORY = 99 * 1024  # The least that a GPU with bf16 gives a block.


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90], ids=["A100", "H100"])
def test_kernels_compile_and_fit(capability, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from embryo_dist.models.fused import resnet

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    built, run = set(), triton.JITFunction.run
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *given, **how: built.add(run(*given, **how | {"warmup": True}))
    )
    for views, unfreeze in ((32, "all"), (256, "all"), (32, 2)):
        with torch.device("meta"):
            encoder, images = Encoder("resnet50", 3, 224), torch.empty(views, 3, 224, 224).bfloat16()
        encoder.to(memory_format=torch.channels_last).unfreeze(unfreeze)
        net = encoder.net
        resnet.through([net, *net.layer1, *net.layer2, *net.layer3, *net.layer4], images).sum().backward()
    assert len({kernel.name for kernel in built}) == 10
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY for kernel in built)
