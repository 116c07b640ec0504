"""What a synthetic embryo is made of, at a given time. Lengths are in units of its radius."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

Fate = Literal["high", "low", "hollow", "arrested"]
"""A blastocyst of high or of low quality, one with no inner cell mass, or an embryo that stops dividing."""

CAVITATION_HPI = 100


@dataclass(frozen=True)
class Cell:
    """An ellipsoid, which may be flattened along the line from the embryo's centre."""

    centre: np.ndarray
    """x, y and depth."""
    radius: float
    flatness: float = 1.0
    """Its shortest axis over its longest."""
    opacity: float = 0.0
    """How much darker than other cytoplasm it is."""


@dataclass(frozen=True)
class Embryo:
    radius: float
    """Inside the zona, as a share of the frame's side."""
    zona: float
    """The zona's thickness."""
    cells: list[Cell]


def develop(fate: Fate, hpi: float, first_radius: float, rng: Generator) -> Embryo:
    """On day 5 a hollow embryo differs from a viable one by little but the inner cell mass. Brightness,
    size and the amount of texture, which an untrained encoder can measure, then say little of the label."""

    def between(low: int, high: int) -> int:
        return int(rng.integers(low, high))

    many_cells = rng.random() < 0.5 if fate == "hollow" else fate == "high"
    expansion = 1.0
    if fate == "arrested":
        cells = _cluster(between(4, 12), rng) + _fragments(between(0, 25), rng)
    elif hpi < CAVITATION_HPI:
        count = between(8, 20) if fate == "hollow" else between(18, 30) + 12 * many_cells
        cells = _cluster(count, rng)
        cells += _fragments(between(6, 30) if fate == "hollow" else between(0, 12), rng)
    else:
        expansion = rng.uniform(1.0, 1.2)
        cells = _trophectoderm(between(50, 90) if many_cells else between(20, 40), rng)
        cells += _fragments(between(6, 20) if fate == "hollow" else between(0, 10), rng)
        if fate != "hollow":
            cells += _inner_mass(rng.uniform(0.36, 0.48) if many_cells else rng.uniform(0.3, 0.42), rng)
    return Embryo(first_radius * expansion, rng.uniform(0.17, 0.25) / expansion**4, cells)


def _directions(count: int, rng: Generator) -> np.ndarray:
    """Unit vectors [count, 3], spread evenly but not regularly."""
    height = 1 - (2 * np.arange(count) + 1) / count
    turn = np.arange(count) * np.pi * (3 - np.sqrt(5))  # The golden angle.
    spiral = np.stack([np.sqrt(1 - height**2) * f(turn) for f in (np.cos, np.sin)] + [height], axis=1)
    rotation, _ = np.linalg.qr(rng.normal(size=(3, 3)))
    points = spiral @ rotation + rng.normal(0, 0.4 / np.sqrt(count + 1), (count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def _cluster(count: int, rng: Generator) -> list[Cell]:
    """Blastomeres that fill the zona between them."""
    radii = 0.92 * count ** (-1 / 3) * rng.uniform(0.8, 1.15, count)
    buried = count // 8
    ways = np.vstack([_directions(count - buried, rng), 0.4 * _directions(buried, rng)])
    return [Cell(way * (1 - radius), radius) for way, radius in zip(ways, radii, strict=True)]


def _trophectoderm(count: int, rng: Generator) -> list[Cell]:
    """The wall of flat cells around the cavity."""
    radii = 2.3 / np.sqrt(count) * rng.uniform(0.85, 1.15, count)
    flatness = rng.uniform(0.3, 0.45)
    return [
        Cell(way * (1 - 0.7 * flatness * radius), radius, flatness)
        for way, radius in zip(_directions(count, rng), radii, strict=True)
    ]


def _inner_mass(radius: float, rng: Generator) -> list[Cell]:
    """A dense ball of cells against the wall."""
    centre = _on_equator(rng) * (0.85 - radius)
    bumps = [Cell(centre + cell.centre * radius, 1.1 * cell.radius * radius) for cell in _cluster(14, rng)]
    return [Cell(centre, 0.9 * radius, opacity=rng.uniform(1.0, 1.9)), *bumps]


def _fragments(count: int, rng: Generator) -> list[Cell]:
    """Scraps of cytoplasm and stray cells, some dark with decay."""
    darkest = rng.uniform(0, 7)
    return [
        Cell(way * rng.uniform(0.6, 0.88), rng.uniform(0.05, 0.14), opacity=rng.uniform(0, darkest))
        for way in _directions(count, rng)
    ]


def _on_equator(rng: Generator) -> np.ndarray:
    turn = rng.uniform(0, 2 * np.pi)
    return np.array([np.cos(turn), np.sin(turn), 0])
