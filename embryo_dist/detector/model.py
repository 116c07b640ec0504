"""The detection CNN of Payá et al., appendix A: is there an embryo, and where is its box?"""

import torch
from torch import Tensor, nn

from embryo_dist.models.tensor_files import TensorFormat

FORMAT = TensorFormat("detector", 1, marker="detector", maker="`shards detector`", version_key="detector")
SIDE = 96
"""Of the network's input, in pixels."""

#  width, stride, dilation
LAYERS = ((16, 2, 1), (24, 2, 1), (48, 2, 1), (48, 1, 1), (48, 1, 2), (48, 1, 1))


class Detector(nn.Module):
    """Maps frames [n, 1, SIDE, SIDE] to [n, 4]: a logit of presence, then x, y and diameter in sides.

    Each cell of a coarse grid votes for a box near itself. What is learnt about one part of the well
    therefore holds for all of it, and a few dozen frames are enough.
    """

    def __init__(self) -> None:
        super().__init__()
        self.votes, narrow = nn.Sequential(), 1
        for wide, stride, dilation in LAYERS:
            convolution = nn.Conv2d(narrow, wide, 3, stride, dilation, dilation, bias=False)
            self.votes.append(nn.Sequential(convolution, nn.BatchNorm2d(wide), nn.ReLU(inplace=True)))
            narrow = wide
        self.votes.append(nn.Conv2d(narrow, 4, 1))

    def forward(self, frames: Tensor) -> Tensor:
        spread, mean = torch.std_mean(frames, (1, 2, 3), keepdim=True)
        votes = self.votes((frames - mean) / (spread + 0.02))
        logits, dx, dy, size = votes.unbind(1)  # each [n, rows, columns]
        places = torch.arange(logits.shape[1], device=frames.device) / logits.shape[1]
        boxes = torch.stack([places + dx / 8, places[:, None] + dy / 8, 0.5 + size / 8], 1).flatten(2)
        logits = logits.flatten(1)
        presence = logits.logsumexp(1, keepdim=True) - 5  # Undecided, while no cell stands out.
        return torch.cat([presence, (boxes * logits.softmax(1)[:, None]).sum(2)], 1)
