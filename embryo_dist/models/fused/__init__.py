"""Training kernels for bottleneck ResNets: the same function and state dict, with fewer trips to memory.

Only the submodules import Triton, which a machine without a GPU may lack.
"""

from timm.models.resnet import Bottleneck, ResNet
from torch import nn

from embryo_dist.models.encoder import Encoder

_PARTS = (Bottleneck, nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity)


def fits(encoder: Encoder) -> bool:
    """Whether this is a plain ResNet, Wide ResNet or ResNeXt of bottleneck blocks."""
    net: ResNet = encoder.net
    if type(net) is not ResNet or (type(net.conv1), type(net.maxpool)) != (nn.Conv2d, nn.MaxPool2d):
        return False
    blocks = [*net.layer1, *net.layer2, *net.layer3, *net.layer4]
    parts = [net.conv1, net.bn1, net.act1, *(part for block in blocks for part in block.modules())]
    return (
        all(type(part) in _PARTS for part in parts)
        and all(part.out_channels % 64 == 0 for part in parts if isinstance(part, nn.Conv2d))
        and all(_is_pointwise(block.downsample[0]) for block in blocks if block.downsample)
    )


def _is_pointwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)
