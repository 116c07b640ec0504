"""On CPU: the memory of the loss at a very large batch, and the time to save a ResNet-50's checkpoint.

python -m benchmarks.overheads
"""

import resource
import tempfile
import time
from pathlib import Path

import torch

from embryo_dist.methods.losses import supcon
from embryo_dist.models.encoder import Encoder
from embryo_dist.training import checkpoint
from embryo_dist.training.loop import SECONDS_BETWEEN_CHECKPOINTS

VIEWS, RANKS = 32_768, 8


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    outputs, before = torch.randn(VIEWS, 128, requires_grad=True), peak_gib()
    supcon(outputs, torch.arange(VIEWS) % 2, slice(0, VIEWS // RANKS), temperature=0.1, classes=2).backward()
    print(f"The loss of {VIEWS:,} views, on one rank of {RANKS}: {peak_gib() - before:.2f} GiB")

    weights = Encoder("resnet50", 3, 224).state_dict()
    moments = {f"{moment}/{name}": tensor for name, tensor in weights.items() for moment in "ab"}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        checkpoint.save(
            checkpoint.Checkpoint(checkpoint.TrainState(), weights, moments, weights), Path(folder)
        )
        seconds = time.perf_counter() - began
    print(f"A checkpoint: {seconds:.1f} s, or {seconds / SECONDS_BETWEEN_CHECKPOINTS:.1%} of a run")
