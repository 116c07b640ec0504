"""Self-contained HTML pages, with their figures inside them."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from numpy.typing import NDArray
from PIL import Image

from embryo_dist import __version__
from embryo_dist.files import write_text
from embryo_dist.formatting import cohort, patient_noun, sample_noun
from embryo_dist.shards.manifest import Manifest
from embryo_dist.terminal import counted

TEMPLATES = Path(__file__).with_name("templates")

COLOURS = ("#1f6f9f", "#d1662b", "#3a9470", "#a25aa0", "#c9a227", "#56b4e9", "#8a5a44", "#6b7480")
GREY = "#9aa3ad"

_STYLE = {
    "text.parse_math": False,  # Names of classes and runs are users' text.
    "svg.fonttype": "none",  # The browser sets the text, in any script.
    "svg.hashsalt": "",
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": "#1d2733",
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.titlesize": 10,
    "xtick.color": "#5b6673",
    "ytick.color": "#5b6673",
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def write_page(template: Path, out: Path, manifest: Manifest, **context: Any) -> None:
    """Fill `template`, which extends "page.html", about the shards of `manifest`. All text is escaped."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.globals.update(
        manifest=manifest,
        sample=sample_noun(manifest.preprocessing),
        patient=patient_noun(manifest),
        zip=zip,
        counted=counted,
        cohort=partial(cohort, manifest=manifest),
    )
    write_text(out, pages.get_template(template.name).render(version=__version__, **context))


@dataclass(frozen=True)
class Plot:
    """What `draw` puts on a figure of this size in inches. As text, it is the `src` of an image."""

    draw: Callable[[Figure], object]
    width: float = 4.4
    height: float = 3.7

    @contextmanager
    def drawn(self) -> Iterator[Figure]:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
            figure = Figure((self.width, self.height), layout="constrained")
            self.draw(figure)
            yield figure

    def __str__(self) -> str:
        with self.drawn() as figure:
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        return inline("svg+xml", svg)


def plot(draw: Callable[[Figure], object], width: float, height: float) -> str:
    return str(Plot(draw, width, height))


def picture(pixels: NDArray[np.uint8]) -> str:
    """Grey [height, width] or colour [height, width, 3] pixels, as the `src` of an image."""
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=88)
    return inline("jpeg", jpeg)


def inline(kind: str, image: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image.getvalue()).decode()}"
