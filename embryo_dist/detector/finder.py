"""A trained detector, as a stand-in for the built-in locator."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from embryo_dist.detector.model import FORMAT, SIDE, Detector
from embryo_dist.ingest.crop.locate import Finder, Sighting
from embryo_dist.models.encoder import as_images
from embryo_dist.runs import Run


def load_detector(path: Path) -> Finder:
    """From a detector's folder or file, a function like `locate`. Threads may share it."""
    detector = Detector().eval()
    detector.load_state_dict(FORMAT.load(Run(path).model_file if path.is_dir() else path)[0])
    return partial(_detect, detector)


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """The whole frame as [SIDE, SIDE], made square by repeating its last row or column."""
    height, width = (max(round(length * SIDE / max(frame.shape)), 1) for length in frame.shape)
    small = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
    return np.pad(small, ((0, SIDE - height), (0, SIDE - width)), mode="edge")


@torch.inference_mode()
def _detect(detector: Detector, frame: np.ndarray, usual: float | None = None) -> Sighting:
    """It has learnt its camera's sizes, so it needs no `usual`."""
    (answer,) = detector(as_images(torch.from_numpy(thumbnail(frame))[None, :, :, None]))
    height, width = frame.shape
    x, y, diameter = np.clip(answer[1:].numpy() * max(height, width), 0, [width, height, np.inf]).tolist()
    confidence = answer[0].sigmoid().item()
    return Sighting(x, y, diameter, confidence, confidence >= 0.5)
