"""figures/, beside report.html: each of the page's figures as SVG and as PNG, for a paper."""

import io
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from embryo_dist.files import atomic
from embryo_dist.outputs import FIGURES, figure_mark
from embryo_dist.reports.page import Plot, inline

DOTS_PER_INCH = 300


def clear_figures(out: Path) -> None:
    """Remove those of an earlier report, which may be of other tasks or other numbers."""
    for pattern, is_ours in FIGURES.items():
        for path in filter(is_ours, out.glob(pattern)):
            path.unlink()


def save_figures(plots: Mapping[str, Plot | None], out: Path, task: str | None = None) -> dict[str, str]:
    """Write figures/TASK_NAME.svg and .png for each of `plots`. Returns each one's `src` for the page."""
    stem = f"{quote(task, safe='')}_" if task else ""
    return {name: _save(plot, out / "figures", stem + name) for name, plot in plots.items() if plot}


def _save(plot: Plot, folder: Path, stem: str) -> str:
    svg, png = folder / f"{stem}.svg", folder / f"{stem}.png"
    with plot.drawn() as figure:
        figure.savefig(
            vector := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": figure_mark(svg)}
        )
        figure.set_layout_engine(None)  # It is laid out now, which takes most of the time.
        with atomic(png) as scratch:
            figure.savefig(
                scratch,
                format="png",
                dpi=DOTS_PER_INCH,
                metadata={"Software": figure_mark(png)},
                pil_kwargs={"compress_level": 1},
            )
    with atomic(svg) as scratch:
        scratch.write_bytes(vector.getvalue())
    return inline("svg+xml", vector)
