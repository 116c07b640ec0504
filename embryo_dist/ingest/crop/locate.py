"""Find the embryo in a frame, with no training.

A well is flat, and its rim and tooling marks each run one way. Cells alone vary in every direction
at once. So the embryo is the disc that holds the most of such texture and ends at an outline.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SIDE = 160
"""The shorter side of the frame as it is searched. Lengths below are in these pixels."""
RADII = np.arange(20, 81)
"""An embryo spans from a quarter of the frame to all of it."""
FAINTEST = 0.015
"""The contrast (change a pixel, as a share of the light) that parts embryos from empty wells. It lies
between a zygote, the faintest of embryos, and a well full of debris."""
OUTLINE_WORTH = 12
"""A sharp outline counts as much as a band of cells this wide."""
CAVITY = 0.7
"""The share of an embryo's radius that may be hollow, as a blastocyst's is."""
UNSEEN = -0.5
"""What a pixel beyond the frame counts, where cells count 1 and the well -1."""
CLOSE_UP = 0.65
"""Where embryos span more of the frame, an inner cell mass is large enough to be taken for one."""
WIDE_FIELD = 0.33
"""Where embryos span less, the frame is searched at a larger size."""
MOST_ZOOM = 4
SMALLEST, FULLNESS = 0.7, 0.1
"""A second embryo has at least this share of the first's width, and of its area in cells less well."""
SURE = 0.85
"""And this confidence, which a stretch of the first embryo's wall does not reach."""

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_REACH = 8
_SHIFTS = np.mgrid[-_REACH : _REACH + 1, -_REACH : _REACH + 1].reshape(2, -1).T
_SHIFTS = _SHIFTS[np.hypot(*_SHIFTS.T) <= _REACH]
# To first order, shifting a circle moves its crossing of each ray by the shift along that ray.
_OUTWARD = np.rint(_SHIFTS @ [np.cos(_ANGLES), np.sin(_ANGLES)]).astype(int).T.copy()  # [rays, shifts]
_DISTANCES = np.arange(RADII[-1] + 2 * _REACH, dtype=np.float32)


@dataclass(frozen=True)
class Sighting:
    """The embryo's centre and its diameter inside the zona, in frame pixels."""

    x: float
    y: float
    diameter: float
    confidence: float
    """From 0 to 1."""
    present: bool
    alone: bool = True
    """False if the frame shows a second embryo."""


Finder = Callable[[np.ndarray, float | None], Sighting]
"""`locate`, or a stand-in for it."""


def locate(frame: np.ndarray, usual: float | None = None) -> Sighting:
    """Locate the embryo in one focal plane, uint8 [H, W].

    `usual` is the diameter of this camera's embryos as a share of the frame's shorter side, if it is known.
    """
    height, width = frame.shape
    scale = max(min(height, width), max(height, width) / 4) / SIDE  # A thin strip must not cost more.
    if usual and usual < WIDE_FIELD:
        scale *= max(usual / 0.45, 1 / MOST_ZOOM)  # As wide as in the paper's frames.
    size = max(round(width / scale), 4), max(round(height / scale), 4)
    search = _Search.of(cv2.resize(frame.astype(np.float32), size, interpolation=cv2.INTER_AREA))
    found = search.refine(*_fullest_disc(search.cells, RADII[0])[:2], RADII[0])
    radius = (usual or 0) * min(height, width) / scale / 2
    if usual and usual > CLOSE_UP and found.present and found.radius < 0.75 * radius:
        least = min(round(0.85 * radius), RADII[-1] - 4)
        starts = _fullest_disc(search.cells, least)[:2], (size[0] / 2, size[1] / 2)
        whole = max((search.refine(x, y, least) for x, y in starts), key=lambda circle: circle.confidence)
        found = whole if whole.present else found
    x, y = np.clip([(found.x + 0.5) * scale, (found.y + 0.5) * scale], 0, [width, height]).tolist()
    alone = not (found.present and search.has_another(found))
    return Sighting(x, y, 2 * found.radius * scale, found.confidence, found.present, alone)


class _Circle(NamedTuple):
    x: float
    y: float
    radius: int
    confidence: float

    @property
    def present(self) -> bool:
        return self.confidence >= 0.5


@dataclass(frozen=True)
class _Search:
    image: np.ndarray
    light: np.ndarray
    texture: np.ndarray
    level: float
    cells: np.ndarray
    """From -1 for the well to 1 for cells."""

    @classmethod
    def of(cls, image: np.ndarray) -> "_Search":
        light = _light(image)
        texture = _texture(image) / light
        # Cells are judged against the frame's busiest part, so that its contrast does not matter.
        level = max(_busiest(texture), FAINTEST / 2) / 3
        return cls(image, light, texture, level, 2 * texture**2 / (texture**2 + level**2) - 1)

    def refine(self, x: float, y: float, least: int) -> _Circle:
        """The best circle near a rough centre, of at least this radius."""
        for _ in range(2):
            edges = _edges(self.image, self.light, x, y)
            outline = edges / (edges + 4 * self.level)
            x, y, radius = _best_circle(_rays(self.cells - UNSEEN, x, y) + UNSEEN, outline, x, y, least)
        contrast = _contrast(_rays(self.texture, x, y), _edges(self.image, self.light, x, y), radius)
        return _Circle(x, y, radius, contrast**2 / (contrast**2 + FAINTEST**2))

    def has_another(self, first: _Circle) -> bool:
        """Whether a second circle of much the same size lies clear of `first`, and within the frame."""
        cells = cv2.circle(self.cells.copy(), (round(first.x), round(first.y)), first.radius + 2, -1, -1)
        least, needed = max(round(SMALLEST * first.radius), RADII[0]), FULLNESS * np.pi * first.radius**2
        if np.maximum(cells, 0).sum() < 2 * needed:  # As in most frames: too few cells are left.
            return False
        x, y, worth = _fullest_disc(cells, least, first.radius / SMALLEST)
        if worth < needed:
            return False
        second = replace(self, cells=cells).refine(x, y, RADII[0])
        height, width = cells.shape
        apart = np.hypot(second.x - first.x, second.y - first.y) >= 0.95 * (first.radius + second.radius)
        within = min(second.x, second.y, width - second.x, height - second.y) >= 0.7 * second.radius
        return bool(second.confidence >= SURE and second.radius >= least and apart and within)


def _light(image: np.ndarray) -> np.ndarray:
    """The brightness around each pixel, less most of any haze, and kept clear of zero in the shadows."""
    blurred = cv2.blur(image, (15, 15))
    blurred -= 0.75 * blurred.min()
    return blurred + blurred.mean() / 4 + 4


def _texture(image: np.ndarray) -> np.ndarray:
    """The slope of the image in the direction where it varies least, less what noise explains."""
    dx, dy = cv2.Scharr(image, -1, 1, 0, scale=1 / 32), cv2.Scharr(image, -1, 0, 1, scale=1 / 32)
    xx, yy, xy = (cv2.GaussianBlur(product, (9, 9), 1.5) for product in (dx * dx, dy * dy, dx * dy))
    mean, spread = (xx + yy) / 2, cv2.magnitude((xx - yy) / 2, xy)
    least, most = np.maximum(mean - spread, 0), mean + spread  # The structure tensor's eigenvalues.
    exposed = least[(image > image.mean() / 2) & (image < 250)][::5]  # Clipped pixels have no noise.
    noise = 2 * float(np.quantile(exposed, 0.1)) if exposed.size else 0
    # A strong edge that curves, as the rim does, leaks a little into the other direction.
    texture = np.sqrt(np.maximum(least - noise, 0)) - 0.15 * np.sqrt(most)
    return np.maximum(texture, 0)


def _quarter(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=1 / 4, fy=1 / 4, interpolation=cv2.INTER_AREA)


def _busiest(texture: np.ndarray) -> float:
    """The highest median texture of any window the size of a small embryo. Lettering is too thin for it."""
    thousandths = cv2.convertScaleAbs(np.pad(_quarter(texture), 1), alpha=1000)
    return float(cv2.medianBlur(thousandths, 13).max()) / 1000


def _pardon(cells: np.ndarray) -> np.ndarray:
    """What to add within the cavity, where a flat pixel counts only a little against a disc."""
    return np.maximum(-0.3 - cells, 0)


def _disc_sums(image: np.ndarray, radius: int, beyond: float = 0) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2).astype(np.float32)
    sums: np.ndarray = cv2.filter2D(image - beyond, -1, disc, borderType=cv2.BORDER_CONSTANT)
    return sums + beyond * float(disc.sum())


def _fullest_disc(cells: np.ndarray, least: int, most: float = RADII[-1]) -> tuple[float, float, float]:
    """The rough centre of the disc that holds the most cells and the least well, and its total."""
    coarse, radii = _quarter(cells), RADII[4::8]
    totals = np.array(
        [
            _disc_sums(coarse, radius, UNSEEN) + _disc_sums(_pardon(coarse), round(CAVITY * radius))
            for radius in radii[(radii >= least) & (radii <= most)] // 4
        ]
    )
    _, y, x = np.unravel_index(totals.argmax(), totals.shape)
    return 4 * float(x) + 1.5, 4 * float(y) + 1.5, 16 * float(totals.max())


def _rays(image: np.ndarray, x: float, y: float) -> np.ndarray:
    """The image along rays from a point, [rays, distances]; zero beyond the frame."""
    shape = len(_DISTANCES), len(_ANGLES)
    return cv2.warpPolar(image, shape, (x, y), len(_DISTANCES), cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS)


def _edges(image: np.ndarray, light: np.ndarray, x: float, y: float) -> np.ndarray:
    """How fast the image changes along each ray."""
    return np.abs(np.gradient(_rays(image, x, y), axis=1)) * _rays(1 / light, x, y)


def _best_circle(
    cells: np.ndarray, outline: np.ndarray, x: float, y: float, least: int
) -> tuple[float, float, int]:
    """Of the circles centred near where the rays start, the one with the most cells and outline."""
    worth = np.cumsum(cells * _DISTANCES, axis=1) + OUTLINE_WORTH * outline * _DISTANCES
    worth += np.cumsum(_pardon(cells) * _DISTANCES, axis=1)[:, (CAVITY * _DISTANCES).astype(int)]
    by_radius = sliding_window_view(worth, len(RADII), axis=1)
    totals = by_radius[np.arange(len(_ANGLES))[:, None], RADII[0] + _OUTWARD].sum(axis=0)  # [shifts, radii]
    totals[:, least > RADII] = -np.inf
    shift, radius = np.unravel_index(totals.argmax(), totals.shape)
    return float(x + _SHIFTS[shift, 0]), float(y + _SHIFTS[shift, 1]), int(RADII[radius])


def _contrast(texture: np.ndarray, edges: np.ndarray, radius: int) -> float:
    """An embryo has texture and an outline on every side. Debris and lettering fail on their worst rays."""
    within = texture[:, radius // 4 : max(radius * 6 // 7, RADII[0] * 4 // 3)].mean(axis=1)
    outline = edges[:, radius - 4 : radius + 3].max(axis=1)
    return float(np.sqrt(np.quantile(within, 0.25) * np.quantile(outline, 0.1)))
