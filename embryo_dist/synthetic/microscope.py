"""Photograph a synthetic embryo in its well, as an incubator's modulation-contrast optics would.

Such optics light a slope in the specimen's thickness from one side, so cells look embossed.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from embryo_dist.synthetic.anatomy import Cell, Embryo

SIDE = 250
"""Of a frame, in pixels."""
WELL_RADIUS = 0.41
FOCALS = (-15, 0, 15)
DEPTHS = np.array([-0.7, 0, 0.7])
"""The layers that cells are sorted into: each is sharp in one focal plane."""


@dataclass(frozen=True)
class Well:
    image: np.ndarray
    """With nothing in it; 1 is the brightness of its floor."""
    centre: np.ndarray
    light: np.ndarray
    """The unit vector towards the lit side."""


def empty_well(light_angle: float, rng: Generator) -> Well:
    centre = SIDE * (0.5 + rng.uniform(-0.04, 0.04, 2))
    light = np.array([np.cos(light_angle), np.sin(light_angle)])
    y, x = ((np.arange(SIDE) - centre[::-1, None]) / (WELL_RADIUS * SIDE)).astype(np.float32)
    x, y = x[None, :], y[:, None]
    distance = np.hypot(x, y)
    lit = (1 + np.tanh(4 * (x * float(light[0]) + y * float(light[1])) + 0.8)) / 2
    grooves = 0.12 * np.sin(distance * rng.uniform(90, 130) + _ripples((SIDE, SIDE), 25, rng))
    wall = lit * (0.75 + grooves + 2 * np.exp(-(((distance - 1) / 0.06) ** 2))) + 0.02
    floor = 0.95 + 0.08 * lit
    for x_speck, y_speck in rng.integers(0, SIDE, (rng.integers(30), 2)).tolist():
        cv2.circle(floor, (x_speck, y_speck), int(rng.integers(1, 3)), rng.uniform(0.5, 0.9), -1)
    return Well(_blur(np.where(distance < 1, floor, wall), 1.5), centre, light)


def resting_place(well: Well, radius: float, rng: Generator) -> np.ndarray:
    """A centre, in pixels, for an embryo of this radius: as often as not, near the rim."""
    turn = rng.uniform(0, 2 * np.pi)
    reach = (WELL_RADIUS - radius - 0.01) * SIDE * np.sqrt(rng.uniform())
    return well.centre + reach * np.array([np.cos(turn), np.sin(turn)])


def photograph(
    well: Well, embryo: Embryo | None, centre: np.ndarray, exposure: float, rng: Generator
) -> np.ndarray:
    """A focal stack, uint8 [planes, SIDE, SIDE]. `exposure` is the grey level of the well's floor."""
    stack = np.stack([well.image] * len(FOCALS))
    if embryo:
        layers = _layers(embryo, well.light, rng)
        shift = np.column_stack([np.eye(2), centre - len(layers[0]) / 2])
        misfocus, softness = rng.normal(0, 0.12), rng.uniform(0.2, 0.6)
        for plane, focus in zip(stack, DEPTHS + misfocus, strict=True):
            shade = np.sum(list(map(_blur, layers, softness + 1.6 * abs(DEPTHS - focus))), axis=0)
            plane *= np.exp(cv2.warpAffine(shade, shift, (SIDE, SIDE)))
    noise = rng.standard_normal(stack.shape, np.float32)
    return np.clip(stack * exposure + noise, 0, 255).astype(np.uint8)


def _layers(embryo: Embryo, light: np.ndarray, rng: Generator) -> list[np.ndarray]:
    """For each depth, the logarithm of the factor by which the embryo brightens or dims the light."""
    radius = embryo.radius * SIDE
    side = round(2.7 * radius)
    axis = ((np.arange(side) - (side - 1) / 2) / radius).astype(np.float32)
    # Nothing alive is a true ellipsoid.
    x = axis[None, :] + 0.015 * _ripples((side, side), 20, rng)
    y = axis[:, None] + 0.015 * _ripples((side, side), 20, rng)
    distance = np.hypot(x, y)
    inside = np.clip((1 - distance) * radius, 0, 1)

    thickness = np.zeros((len(DEPTHS), side, side), np.float32)
    shadow = np.zeros((side, side), np.float32)
    for cell in embryo.cells:
        window, chord = _chord(cell, x, y, radius)
        # Where cells meet the thicker wins, which leaves a crease between them.
        under = thickness[np.abs(DEPTHS - cell.centre[2]).argmin()][window]
        np.maximum(under, chord, out=under)
        shadow[window] += cell.opacity * chord
    relief, darkness = rng.uniform(0.35, 0.7), rng.uniform(-0.1, 0.2)
    grain = rng.uniform(0.08, 0.25) * _ripples((side, side), rng.uniform(1.3, 3), rng)
    layers = []
    for layer in thickness * inside:
        dx, dy = (cv2.Sobel(layer, -1, *order, scale=radius / 8) for order in ((1, 0), (0, 1)))
        slope = np.tanh(-dx * float(light[0]) - dy * float(light[1]))
        membranes = np.tanh(cv2.magnitude(dx, dy) / 3) ** 2
        layers.append(relief * (slope - 0.7 * membranes) + np.sqrt(layer) * (grain - darkness))
    zona = np.clip((1 + embryo.zona - distance) * radius / 2, 0, 1) * (1 - inside)
    lining = np.exp(-(((distance - 1.01) * radius) ** 2))
    specks = (zona + inside) * _ripples((side, side), 2, rng)
    layers[1] += 0.035 * specks - 0.07 * zona - 0.3 * lining - shadow
    return layers


def _chord(cell: Cell, x: np.ndarray, y: np.ndarray, pixels: float) -> tuple[tuple[slice, ...], np.ndarray]:
    """The window of the picture that a cell falls in, and its thickness there."""
    cx, cy, depth = cell.centre.tolist()
    middle, reach = len(x) / 2, float(cell.radius) + 0.06
    window = tuple(
        slice(max(int(middle + (at - reach) * pixels), 0), int(middle + (at + reach) * pixels))
        for at in (cy, cx)
    )
    off_axis = (cx**2 + cy**2) ** 0.5 + 1e-9
    facing = abs(depth) / (off_axis**2 + depth**2) ** 0.5
    squash = float(np.sqrt(facing**2 + (1 - facing**2) * cell.flatness**2))
    dx, dy = x[window] - cx, y[window] - cy
    outward, around = (dx * cx + dy * cy) / (off_axis * squash), (dy * cx - dx * cy) / off_axis
    chord = np.sqrt(np.maximum(float(cell.radius) ** 2 - outward**2 - around**2, 0))
    return window, chord * (cell.flatness / squash)


def _ripples(shape: tuple[int, int], wavelength: float, rng: Generator) -> np.ndarray:
    """Smooth noise with a spread of about 1."""
    coarse = rng.standard_normal([round(length / wavelength) + 1 for length in shape], np.float32)
    return cv2.resize(coarse, shape, interpolation=cv2.INTER_CUBIC)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (2 * round(2.5 * sigma) + 1,) * 2, sigma)
