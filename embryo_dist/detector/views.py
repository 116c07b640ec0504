"""The detector's views: the embryo is moved about its well or painted out, then the frame is warped."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from embryo_dist.data.pipeline import albumentations
from embryo_dist.detector.examples import Box, Example

EMPTIED, MOVED = 0.25, 0.35
"""The shares of views whose embryo is painted out, and painted out and put back elsewhere. Without the
second, the network could take any trace of painting to mean an empty well."""
CORE = 0.4
"""albumentations moves a box this much of the embryo's size: it would clip the whole one at the border."""


def make_pipeline() -> Any:
    return albumentations.Compose(
        [
            albumentations.HorizontalFlip(),
            albumentations.Affine(
                scale=(0.75, 1.2),
                keep_ratio=True,
                translate_percent=(-0.12, 0.12),
                rotate=(-180, 180),
                rotate_method="ellipse",
                border_mode=cv2.BORDER_REPLICATE,
                p=0.9,
            ),
            albumentations.RandomGamma((60, 170)),
            albumentations.RandomBrightnessContrast(0.1, (-0.6, 0.4)),
            albumentations.GaussianBlur(sigma_limit=(0.3, 0.8), p=0.3),
            albumentations.GaussNoise((0.004, 0.015), p=0.3),
        ],
        albumentations.BboxParams("yolo", clip=True, min_visibility=0.9, check_each_transform=False),
    )


def make_view(example: Example, pipeline: Any, rng: Generator) -> Example:
    pixels, box, chance = example.pixels, example.box, rng.random()
    if box and chance < EMPTIED:
        pixels, box = painted_out(pixels, box, rng), None
    elif box:
        pixels = _faded(pixels, box, rng)
        if chance < EMPTIED + MOVED:
            pixels, box = _moved(pixels, box, rng)
    pipeline.set_random_seed(int(rng.integers(2**32)))
    view = pipeline(image=pixels, bboxes=[(*box[:2], CORE * box[2], CORE * box[2])] if box else [])
    if not box:
        return Example(example.embryo, view["image"], None)
    if not len(view["bboxes"]):  # The embryo was carried out of the frame.
        return example
    ((x, y, width, height),) = view["bboxes"]
    return Example(example.embryo, view["image"], (x, y, (width + height) / 2 / CORE))


def painted_out(pixels: np.ndarray, box: Box, rng: Generator) -> np.ndarray:
    """The embryo covered with the grey around it, plain or graded, and now and then its zona left."""
    cover = _cover(len(pixels), box, rng.uniform(0.02, 0.09), rng.uniform(0.003, 0.03))
    near = _cover(len(pixels), box, 0.1, 0.01) > np.maximum(cover, 0.5)
    fill = np.median(pixels[near] if near.any() else pixels)
    if rng.random() < 0.4:
        outside = 1 - cover + 1e-4
        fill = cv2.blur(pixels * outside, (41, 41)) / cv2.blur(outside, (41, 41))
    return _blend(pixels, fill + rng.normal(0, rng.uniform(0, 1.5), pixels.shape), cover)


def _faded(pixels: np.ndarray, box: Box, rng: Generator) -> np.ndarray:
    """Embryos differ in contrast far more than one clinic's few blastocysts show."""
    inside = _cover(len(pixels), box, 0.03, 0.03)
    return _blend(pixels, cv2.blur(pixels, (15, 15)), inside * max(rng.uniform(-0.6, 0.7), 0))


def _moved(pixels: np.ndarray, box: Box, rng: Generator) -> tuple[np.ndarray, Box]:
    side = len(pixels)
    dx, dy = ((rng.uniform(0.35, 0.65, 2) - box[:2]) * side).round().astype(int).tolist()
    moved = box[0] + dx / side, box[1] + dy / side, box[2]
    cover = _cover(side, moved, rng.uniform(0.01, 0.06), 0.02)
    return _blend(painted_out(pixels, box, rng), np.roll(pixels, (dy, dx), (0, 1)), cover), moved


def _cover(side: int, box: Box, margin: float, softness: float) -> np.ndarray:
    """1 on the embryo and a margin around it, falling to 0 beyond."""
    x, y, diameter = box
    places = (np.arange(side) + 0.5) / side
    beyond = np.sqrt((places - x) ** 2 + (places[:, None] - y) ** 2) - diameter / 2 - margin
    return np.clip(1 - beyond / softness, 0, 1)


def _blend(under: np.ndarray, over: np.ndarray, cover: np.ndarray) -> np.ndarray:
    return np.clip(under * (1 - cover) + over * cover + 0.5, 0, 255).astype(np.uint8)
