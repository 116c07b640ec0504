"""Time `compare` on two ResNet-18s against the forward passes and denoising that it cannot do without.

    python -m benchmarks.compare [--tiles 1000] [--size 224] [--texture-window 49]

The tiles are synthetic and the encoders untrained: neither changes the work.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import embryo_dist
from embryo_dist.comparison.measure import IMAGES_AT_ONCE
from embryo_dist.comparison.perturbations import perturbations
from embryo_dist.distributed.world import alone
from embryo_dist.models.encoder import as_images
from embryo_dist.models.saved import load_model
from embryo_dist.shards.reading import open_shards
from tests.packing import pack


def tiles(folder: Path, count: int, size: int) -> Path:
    """`count` validation tiles, four a patient."""
    number = np.arange(count)
    samples = pd.DataFrame({"embryo": number, "patient": number // 4, "split": "val"}).astype(str)
    others = pd.DataFrame(
        {"embryo": list("abcdefgh"), "patient": list("abcdefgh"), "split": ["train", "test"] * 4}
    )
    samples = pd.concat([samples, others.sort_values("split")], ignore_index=True)
    samples["grade"] = np.where(samples.index % 2, "high", "low")
    pixels = np.random.default_rng(0).integers(100, 156, (len(samples), size, size, 3), np.uint8)
    return pack(folder, pixels, samples, colour=True)


def seconds(work: Callable[[], object]) -> np.ndarray:
    """On the wall clock, and of CPU."""
    before = np.array([time.perf_counter(), time.process_time()])
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()]) - before


@torch.no_grad()
def needed(config: embryo_dist.CompareConfig) -> dict[str, np.ndarray]:
    """Each model on the original and on each perturbed image, one random network, and the denoising."""
    shards, device = open_shards(config.data), alone().device
    model = load_model(config.runs[0] / "model.safetensors").to(device, memory_format=torch.channels_last)
    grid = perturbations(shards.manifest.preprocessing, config.texture_window)
    rows = np.flatnonzero(shards.samples["split"] == "val")
    spent = {"forward passes": np.zeros(2), "denoising": np.zeros(2)}
    for batch in torch.as_tensor(rows).split(IMAGES_AT_ONCE[device.type]):
        images = as_images(torch.as_tensor(shards.read(batch.numpy()), device=device))
        for _ in range(2 * (1 + len(grid)) + 1):
            spent["forward passes"] += seconds(partial(model, images))
        for how in grid:
            if how.name == "texture":
                spent["denoising"] += seconds(partial(how, images))
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=1000)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--texture-window", type=int, default=49)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        few, runs = tiles(folder / "few", 4, options.size), (folder / "a", folder / "b")
        for seed, out in enumerate(runs):
            frozen = {
                "backbone": "resnet18",
                "pretrained": False,
                "unfreeze": 0,
                "devices": 1,
                "wandb": "disabled",
            }
            embryo_dist.train(embryo_dist.TrainConfig(data=few, out=out, seed=seed, **frozen))
        config = embryo_dist.CompareConfig(
            runs=runs,
            data=tiles(folder / "many", options.tiles, options.size),
            out=folder / "comparison",
            samples=options.tiles,
            texture_window=options.texture_window,
        )
        spent = needed(config)
        floor = sum(spent.values())
        spent["compare"] = seconds(partial(embryo_dist.compare, config))
    print(
        f"\n{options.tiles} tiles of {options.size} px, {alone().device}, {torch.get_num_threads()} threads"
    )
    for name, (wall, cpu) in spent.items():
        print(f"{name:15}{wall:8.1f} s{cpu:8.1f} s of CPU")
    print("{:15}{:8.2f} ×{:8.2f} ×".format("ratio", *(spent["compare"] / floor)))


if __name__ == "__main__":
    main()
