"""What goes into the cropper, and what comes out."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Frame(NamedTuple):
    """Where one plane of one moment is kept. A source lists millions of these without decoding any."""

    embryo: str
    path: str
    part: int = 0
    """Which image of the file: a page, a video frame, a database row or a byte offset."""
    focal: float = 0.0
    run: int | None = None
    """The number of the moment, from 1."""
    hpi: float | None = None
    patient: str = ""
    slide: str = ""
    """What its embryo is numbered within: a slide, or the tar of which it is a key."""
    label: str = ""


@dataclass(frozen=True)
class Moment:
    """The frames that make one sample, in rising order of plane."""

    embryo: str
    hpi: float | None
    frames: tuple[Frame, ...]
    corner: tuple[int, int] | None = None
    """A tile's top left pixel."""
    guide: Frame | None = field(default=None, repr=False)
    """The plane to find the embryo in, where it is not the middle of `frames`."""


@dataclass(frozen=True, eq=False)
class Sample:
    embryo: str
    hpi: float | None
    """The time that was asked for."""
    pixels: NDArray[np.uint8]
    """[size, size, channels]"""
    x: float
    y: float
    digest: str = ""
    """Equal for samples cut from identical images."""
    phash: str = ""
    """Near for samples cut from copies of an image."""
    frame_hpi: float | None = None
    confidence: float | None = None
    clipped: bool = False
    """Whether the embryo is wider than the window."""
    slide: str = ""
    """For a tile, the image that it was cut from."""
    mask: str = ""
    frame_label: str = ""
    """The `{label}` in its frame's path."""
    patient: str = ""
    cycle: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    """For `predict`, its row of the label table."""


@dataclass(frozen=True, eq=False)
class Rejection:
    embryo: str
    hpi: float | None
    reason: str
    """A phrase that names nobody, by which rejections are counted."""
    detail: str = ""
    pixels: NDArray[np.uint8] | None = None
    """The whole frame, if it looks empty or shows two embryos, for the contact sheet."""
    patient: str = ""
    cycle: str = ""


class Unreadable(Exception):
    """One file or frame is damaged. It is left out, and the rest go on."""
