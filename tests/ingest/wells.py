"""Frames whose embryo is marked, the ways another clinic's could differ, and their wells emptied."""

import csv
from dataclasses import dataclass, replace

import cv2
import numpy as np

from embryo_dist.synthetic import anatomy, microscope


@dataclass(frozen=True)
class Marked:
    name: str
    frame: np.ndarray
    x: float
    y: float
    diameter: float

    def error(self, location):
        """In pixels of a 500 px frame."""
        return np.hypot(location.x - self.x, location.y - self.y) * 500 / min(self.frame.shape)


def read(path):
    # Some real frames lack the JPEG end marker.
    return cv2.imdecode(np.frombuffer(path.read_bytes() + b"\xff\xd9", np.uint8), cv2.IMREAD_GRAYSCALE)


def real_paths(data):
    return sorted(
        path for source in ("stork", "stork_v", "nantes") for path in (data / source).rglob("*.jp*g")
    )


def marked_frames(data):
    with (data / "centres.csv").open() as table:
        return [
            Marked(row["image"], read(data / row["image"]), *(float(row[k]) for k in ("x", "y", "diameter")))
            for row in csv.DictReader(table)
        ]


def other_planes(data, focals):
    """An embryo stays where it is from one focal plane to the next."""
    return [
        replace(marked, frame=read(data / marked.name.replace("_0_", f"_{focal}_")))
        for marked in marked_frames(data)
        if marked.name.startswith("stork/")
        for focal in focals
    ]


def synthetic_frames(count, seed=0):
    rng, frames = np.random.default_rng(seed), []
    for number in range(count):
        well = microscope.empty_well(rng.uniform(0, 2 * np.pi), rng)
        embryo = anatomy.develop(
            rng.choice(["high", "low", "hollow", "arrested"]), rng.choice([90, 115]), 0.24, rng
        )
        centre = microscope.resting_place(well, embryo.radius, rng)
        frame = microscope.photograph(well, embryo, centre, rng.uniform(70, 160), rng)[1]
        frames.append(Marked(f"e{number}.png", frame, *centre, 2 * embryo.radius * len(frame)))
    return frames


def synthetic_empty_frames(count, seed=0):
    rng = np.random.default_rng(seed)
    empty = [microscope.empty_well(rng.uniform(0, 2 * np.pi), rng) for _ in range(count)]
    return [microscope.photograph(well, None, well.centre, rng.uniform(70, 160), rng)[1] for well in empty]


def field(marked, share, side=300):
    """The embryo alone on a plain ground, in the middle of a frame of which it spans this share."""
    zoom, middle = share * side / marked.diameter, side / 2
    affine = np.array([[zoom, 0, middle - zoom * marked.x], [0, zoom, middle - zoom * marked.y]])
    frame = cv2.warpAffine(cv2.GaussianBlur(marked.frame, (0, 0), 0.3 / zoom), affine, (side, side))
    disc = cv2.circle(np.zeros((side, side), np.float32), (side // 2,) * 2, round(0.55 * share * side), 1, -1)
    ground = np.median(frame[disc > 0])
    return _bytes(ground + cv2.GaussianBlur(disc, (0, 0), share * side / 80) * (frame - ground))


def side_by_side(one, other):
    """Two embryos that all but touch."""
    left, right = (field(marked, 0.45).astype(float) for marked in (one, other))
    return _bytes(np.hstack([left[:, :226], right[:, 74:] * left[0, 0] / right[0, 0]]))


def _bytes(values):
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def _noise(frame, sigma):
    return np.random.default_rng(0).normal(0, sigma, frame.shape)


def _pixels(change):
    return lambda marked: replace(marked, frame=_bytes(change(marked.frame)))


def _moved(matrix, width=1.0, height=1.0):
    """`matrix` is affine, with lengths in units of the frame's side."""

    def move(marked):
        side = len(marked.frame)
        affine = np.array(matrix, float) * [1, 1, side]
        size = round(width * side), round(height * side)
        frame = cv2.warpAffine(marked.frame, affine, size, borderMode=cv2.BORDER_REPLICATE)
        x, y = affine @ [marked.x, marked.y, 1]
        return Marked(marked.name, frame, x, y, marked.diameter * np.hypot(*affine[0, :2]))

    return move


def _resized(side):
    def resize(marked):
        frame = cv2.resize(marked.frame, (side, side), interpolation=cv2.INTER_AREA)
        return Marked(
            marked.name, frame, *np.array([marked.x, marked.y, marked.diameter]) * side / len(marked.frame)
        )

    return resize


def _close_up(marked):
    reach = round(marked.diameter * 0.6)
    frame = cv2.getRectSubPix(marked.frame, (2 * reach,) * 2, (marked.x + 10, marked.y - 10))
    return replace(marked, frame=frame, x=reach - 10, y=reach + 10)


def _hollowed(marked):
    """A blastocyst whose cavity shows nothing: all that is left is a thin wall and a mass on one side."""
    if marked.name.startswith("nantes/"):  # These have not formed a cavity.
        return marked
    frame, centre, radius = marked.frame, np.array([marked.x, marked.y]), marked.diameter / 2
    cavity = np.zeros(frame.shape, np.float32)
    cv2.circle(cavity, centre.astype(int).tolist(), int(0.75 * radius), 1, -1)
    cv2.circle(cavity, (int(marked.x + 0.55 * radius), int(marked.y)), int(0.35 * radius), 0, -1)
    cavity = cv2.GaussianBlur(cavity, (0, 0), 3)
    return replace(marked, frame=_bytes(frame + cavity * (cv2.GaussianBlur(frame, (0, 0), 12) - 1.0 * frame)))


def _captioned(frame):
    frame, side = frame.copy(), len(frame)
    for text, x, y in (("Well 07", 0.02, 0.97), ("113.4 h", 0.74, 0.97), ("D2019.04.23_S00442", 0.02, 0.06)):
        cv2.putText(frame, text, (int(x * side), int(y * side)), 0, side / 550, 255, 2, cv2.LINE_AA)
    return frame


def _littered(frame):
    rng, shade, side = np.random.default_rng(0), np.ones(frame.shape, np.float32), len(frame)
    for x, y in rng.integers(0, side, (60, 2)).tolist():
        cv2.circle(shade, (x, y), int(rng.integers(2, side // 60)), rng.uniform(0.4, 1.4), -1)
    return frame * cv2.GaussianBlur(shade, (0, 0), 1)


def _compressed(frame):
    return cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 25])[1], cv2.IMREAD_GRAYSCALE)


VARIATIONS = {
    "as they are": lambda marked: marked,
    "upside down": _moved([[1, 0, 0], [0, -1, 1]]),
    "transposed": _moved([[0, 1, 0], [1, 0, 0]]),
    "shifted by a tenth": _moved([[1, 0, 0.1], [0, 1, -0.08]]),
    "well at 60% of the size": _moved([[0.6, 0, 0.3], [0, 0.6, 0.1]]),
    "close-up": _close_up,
    "featureless cavity": _hollowed,
    "4:3 frame": _moved([[1, 0, 0.25], [0, 1, 0]], width=4 / 3),
    "200 px": _resized(200),
    "1200 px": _resized(1200),
    "a quarter of the light": _pixels(lambda frame: frame / 4),
    "overexposed 1.6 times": _pixels(lambda frame: frame * 1.6),
    "half the contrast": _pixels(lambda frame: frame / 2 + 90),
    "noise of 8 grey levels": _pixels(lambda frame: frame + _noise(frame, 8)),
    "blurred": _pixels(lambda frame: cv2.GaussianBlur(frame, (0, 0), len(frame) / 330)),
    "JPEG quality 25": _pixels(_compressed),
    "burnt-in text": _pixels(_captioned),
    "debris": _pixels(_littered),
}


def emptied(marked):
    """The frame with its embryo painted out, by name of the way it was done."""
    frame, side = marked.frame, len(marked.frame)
    rows, columns = np.ogrid[:side, :side]
    beyond = np.hypot(columns - marked.x, rows - marked.y) - marked.diameter / 2
    embryo, with_zona = beyond < 0.02 * side, beyond < 0.07 * side
    floor = np.median(frame[with_zona & ~embryo])
    soft = cv2.GaussianBlur(with_zona.astype(np.float32), (0, 0), side / 100)
    small = [cv2.resize(part, (250, 250)) for part in (frame, with_zona.astype(np.uint8))]
    inpainted = cv2.resize(cv2.inpaint(*small, 3, cv2.INPAINT_TELEA), (side, side))
    square = (abs(columns - marked.x) < marked.diameter * 0.6) & (
        abs(rows - marked.y) < marked.diameter * 0.6
    )
    fills = {
        "flat": np.where(with_zona, floor, frame),
        "flat, zona left": np.where(embryo, floor, frame),
        "square": np.where(square, floor, frame),
        "feathered, with grain": soft * (floor + _noise(frame, 3)) + (1 - soft) * frame,
        "coarse grain": np.where(with_zona, floor + _noise(frame, 6), frame),
        "inpainted": np.where(with_zona, inpainted, frame),
        "smeared": np.where(with_zona, cv2.blur(frame, (side // 5,) * 2), frame),
    }
    return {name: _bytes(fill) for name, fill in fills.items()}
