"""Find the embryo in a frame."""

from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class Location:
    """The embryo's centre and diameter, in frame pixels."""

    x: float
    y: float
    diameter: float
    confidence: float
    present: bool


def locate(frame: np.ndarray) -> Location:
    """Locate the embryo in a uint8 [H, W] frame by its texture."""
    scale = min(frame.shape) / 128
    size = round(frame.shape[1] / scale), round(frame.shape[0] / scale)
    small = cv2.resize(frame, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    detail = np.abs(small - cv2.medianBlur(small, 5)) / (cv2.blur(small, (15, 15)) + small.mean() + 1)
    texture = cv2.blur(np.minimum(detail, 0.02), (55, 55), borderType=cv2.BORDER_CONSTANT)
    _, peak, _, (x, y) = cv2.minMaxLoc(texture)
    return Location((x + 0.5) * scale, (y + 0.5) * scale, 64 * scale, peak / 0.02, peak > 0.003)
