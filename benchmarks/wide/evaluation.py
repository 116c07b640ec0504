"""`evaluate`, `predict`, `export` and `compare`, beside the work that they cannot do without.

Small jobs use ResNet-18 at 224 px. Large ones use a tiny ResNet at 32 px, so that what surrounds the encoder
shows. The images are synthetic and the encoders untrained: neither changes the work.
"""

import contextlib
import io
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import torch

from benchmarks.wide.timing import Row, seconds, timed
from embryo_dist.comparison.perturbations import perturbations
from embryo_dist.distributed.world import alone
from embryo_dist.models.saved import load_model, save_model
from embryo_dist.synthetic.cohort import simulate
from embryo_dist.synthetic.microscope import FOCALS
from embryo_dist.threads import cores
from tests.evaluation.finishing import clinic, finish

SMALL, LARGE = ("resnet18", 224), ("test_resnet", 32)
PIXELS_AT_ONCE = 16 * 224**2


def rows(folder):
    for (backbone, size), tested, predicted, compared in ((SMALL, 12, 1, 2), (LARGE, 10_000, 10_000, 200)):
        here, encoder = folder / backbone, f"{backbone} at {size} px"
        with contextlib.redirect_stdout(io.StringIO()):
            own = clinic(here / "own", count=6, size=size)
            a, b = (finish(own, here / str(seed), backbone=backbone, seed=seed) for seed in (1, 2))
        model = load_model(a.model_file).to(alone().device, memory_format=torch.channels_last)

        other = clinic(here / "other", prefix="other", count=tested, size=size)
        yield Row(
            f"evaluate {tested:,} embryos, {encoder}",
            *timed("evaluate", a.folder, "--data", other, "--subgroups", "site", "--against", "grade"),
            "the forward passes of its scores",
            seconds(forward, model, 8 * tested),
        )

        frames = link_frames(folder, here / "frames", predicted)
        stored = replace(model.card.preprocessing, crop="detect", planes=FOCALS)
        model.card = replace(model.card, preprocessing=stored)
        save_model(model, bare := here / "model.safetensors")
        source = "--images", here / "frames", "--pattern", "{embryo}_{focal}.jpg"
        yield Row(
            f"predict {predicted:,} from JPEG frames, {encoder}",
            *timed("predict", bare, *source, "--out", here / "scores.csv"),
            "decoding and forward passes",
            seconds(decode, frames) + seconds(forward, model, 8 * predicted),
        )

        if (backbone, size) == SMALL:
            yield Row(
                f"export {encoder}",
                *timed("export", a.folder, "--out", here / "exported"),
                "`torch.onnx.export`, unchecked",
                seconds(stock_export, model, here / "stock.onnx"),
            )

        splits = "--splits", "train", "val", "test", "--samples", compared
        grid = perturbations(stored, 49)
        yield Row(
            f"compare on {compared:,} embryos, {encoder}",
            *timed("compare", a.folder, b.folder, "--data", other, *splits, "--out", here / "compared"),
            "its forward passes and denoising",
            # Both models on the image and on each perturbation of it, and the random network on the image.
            seconds(forward, model, (2 * (1 + len(grid)) + 1) * compared)
            + seconds(denoise, grid, torch.rand(compared, 3, size, size)),
        )


def link_frames(folder, frames, embryos):
    """Focal stacks of so many embryos: hard links to those of a few synthetic patients."""
    if not (originals := folder / "originals").exists():
        simulate(originals, patients=4, seed=1)
    stacks = [sorted(originals.glob(f"*/11*_F{focal}.jpg")) for focal in FOCALS]
    frames.mkdir()
    for embryo in range(embryos):
        for focal, planes in zip(FOCALS, stacks, strict=True):
            (frames / f"{embryo}_{focal}.jpg").hardlink_to(planes[embryo % len(planes)])
    return list(frames.iterdir())


@torch.no_grad()
def forward(model, count):
    size = model.card.preprocessing.size
    images = torch.rand(min(count, PIXELS_AT_ONCE // size**2), size, size, 3, device=alone().device)
    for start in range(0, count, len(images)):
        model(images[: count - start].permute(0, 3, 1, 2)).cpu()


def decode(frames):
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda path: cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).size, frames))


def denoise(grid, images):
    for perturb in grid:
        if perturb.name == "texture":
            perturb(images)


def stock_export(model, path):
    size = model.card.preprocessing.size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        example = torch.rand(2, 3, size, size, device=alone().device)
        torch.onnx.export(model, (example,), path, dynamic_shapes=({0: "images"},), verbose=False)
