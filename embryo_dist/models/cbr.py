"""The small convolution, BatchNorm and ReLU networks that Rymarczyk et al. compare."""

from torch import Tensor, nn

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
