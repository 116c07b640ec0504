"""The small convolution, BatchNorm and ReLU networks that Rymarczyk et al. compare."""

from pathlib import Path

from torch import Tensor, nn

from embryo_dist.errors import in_a_line
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.networks.state_dicts import check_fit, misfit, read_state_dict

#  name: kernel, widths, how many of the blocks end in pooling
SHAPES = {
    "cbr-tiny": (5, (32, 64, 128, 256), 4),
    "cbr-large-wide": (7, (64, 128, 256, 512), 4),
    "cbr-large-tall": (7, (32, 64, 128, 256, 512), 4),
}


class CBR(nn.Module):
    """Describes itself as a timm network does, so that `Encoder` treats both alike."""

    def __init__(self, name: str, channels: int) -> None:
        super().__init__()
        kernel, widths, pooled = SHAPES[name]
        self.blocks = nn.Sequential()
        for index, (narrow, wide) in enumerate(zip((channels, *widths), widths, strict=False)):
            block = nn.Sequential(
                nn.Conv2d(narrow, wide, kernel, padding=kernel // 2, bias=False),
                nn.BatchNorm2d(wide),
                nn.ReLU(inplace=True),
            )
            self.blocks.append(block.append(nn.MaxPool2d(3, 2, padding=1)) if index < pooled else block)
        self.head_hidden_size = widths[-1]
        self.feature_info = [{"module": f"blocks.{index}"} for index in range(len(widths))]
        self.pretrained_cfg = {"mean": (0.5,), "std": (0.25,)}

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.blocks(images).mean((2, 3))
        return features


def create(architecture: Architecture, channels: int, size: int) -> CBR:
    return CBR(architecture.name, channels)


def load(architecture: Architecture, channels: int, size: int, file: Path) -> tuple[CBR, set[str]]:
    """The network with the weights of `file`, and the names of what else the file holds."""
    net = create(architecture, channels, size)
    state, beside = read_state_dict(file, net.state_dict().keys())
    try:
        return net, beside | check_fit(file, architecture.name, *net.load_state_dict(state, strict=False))
    except RuntimeError as error:
        raise misfit(file, architecture.name, in_a_line(error)) from None
