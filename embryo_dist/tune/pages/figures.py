"""Scores against the options that varied. Each figure is returned as the `src` of an image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from embryo_dist.reports.page import COLOURS, GREY, plot
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.tune.pages.formatting import shown

MOST_TICKS = 8
MOST_ACROSS = 3


class Scale:
    """Where an option's values lie along an axis: to scale if they are all numbers, else evenly."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.numeric = all(type(value) in (int, float) for value in values)
        distinct = {shown(value): value for value in values}.values()
        self.distinct = sorted(
            distinct, key=lambda value: (0, value) if type(value) in (int, float) else (1, shown(value))
        )
        self.log = self.numeric and 0 < 5 * min(values) <= max(values)
        names = [shown(value) for value in self.distinct]
        self.places = np.array(
            values if self.numeric else [names.index(shown(value)) for value in values], float
        )

    def mark(self, axes: Axes, name: str) -> None:
        axes.set(xlabel=name, xscale="log" if self.log else "linear")
        if self.log:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        if not self.numeric:
            axes.set_xticks(range(len(self.distinct)), map(shown, self.distinct))
            axes.set_xlim(-0.5, len(self.distinct) - 0.5)
        elif len(self.distinct) <= MOST_TICKS and np.diff(np.unique(self.heights)).min(initial=1) > 0.08:
            axes.set_xticks(self.distinct, map(shown, self.distinct))

    def beside(self, series: int) -> Floats:
        """The places of the first or second series, moved apart so that neither hides the other."""
        shift = 0.025 * (series - 0.5)
        if self.log:
            return self.places * (self.places.max() / self.places.min()) ** shift
        return self.places + shift * (np.ptp(self.places) if self.numeric else len(self.distinct))

    @property
    def heights(self) -> Floats:
        """The places, from 0 to 1."""
        places = np.log(self.places) if self.log else self.places
        return (places - places.min()) / np.ptp(places) if np.ptp(places) else np.full(len(places), 0.5)


def responses(
    columns: Mapping[str, Sequence[Any]], series: Mapping[str, Sequence[float]], pruned: Sequence[bool]
) -> str:
    """A panel for each option, with a dot for each trial: hollow if it was pruned."""
    hollow, across = np.array(pruned), min(len(columns), MOST_ACROSS)
    down = math.ceil(len(columns) / across)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for axes, (name, values) in zip(panels, columns.items(), strict=False):
            scale = Scale(values)
            order = scale.places.argsort()
            for index, (title, scores) in enumerate(series.items()):
                places, heights, colour = scale.beside(index), np.array(scores, float), COLOURS[index]
                axes.plot(places[~hollow], heights[~hollow], "o", color=colour, alpha=0.85, label=title)
                axes.plot(places[hollow], heights[hollow], "o", color=colour, markerfacecolor="none")
                if len(columns) == 1 and _ordered(scale):  # Nothing else varied, so this is a curve.
                    axes.plot(places[order], heights[order], color=colour, linewidth=0.8, alpha=0.5)
            scale.mark(axes, name)
        for spare in panels[len(columns) :]:
            spare.remove()
        _finish(figure)

    return plot(draw, 2.4 + 2.7 * across, 3.2 * down)


def curve(
    name: str, values: Sequence[Any], series: Mapping[str, tuple[Sequence[float], Sequence[float]]]
) -> str:
    """Each series' means, with a bar for each one's spread."""
    scale = Scale(values)
    order = scale.places.argsort()

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (title, (means, spreads)) in enumerate(series.items()):
            heights, bars = (np.array(each, float)[order] for each in (means, spreads))
            places, form = scale.beside(index)[order], "o-" if _ordered(scale) else "o"
            axes.errorbar(places, heights, bars, fmt=form, capsize=3, linewidth=1.2, label=title)
        scale.mark(axes, name)
        _finish(figure)

    return plot(draw, 5.5, 3.2)


def parallel_coordinates(columns: Mapping[str, Sequence[Any]], scores: Sequence[float]) -> str:
    """A line for each trial through its options to its score. The best trial comes first."""
    columns = {**columns, "validation score": [round(score, 3) for score in scores]}
    scales = [Scale(values) for values in columns.values()]
    heights = np.column_stack([scale.heights for scale in scales])
    colours = ScalarMappable(Normalize(min(scores) - 0.25 * np.ptp(scores) - 1e-9, max(scores)), "Blues")

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for trial in reversed(range(1, len(scores))):
            axes.plot(
                heights[trial], color=colours.to_rgba(np.array(scores[trial])), linewidth=1.2, alpha=0.8
            )
        axes.plot(heights[0], color=COLOURS[1], linewidth=2.4)
        for place, (scale, values) in enumerate(zip(scales, columns.values(), strict=True)):
            axes.axvline(place, color=GREY, linewidth=0.8, zorder=0)
            last = -1.0
            for height, text in sorted(set(zip(scale.heights, map(shown, values), strict=True))):
                if height == 1 or last + 0.08 < height < 0.92:
                    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
                    axes.annotate(
                        text, (place, height), (5, 0), textcoords="offset points", va="center", bbox=box
                    )
                    last = height
        axes.set_xticks(range(len(columns)), list(columns))
        axes.set(yticks=[], xlim=(-0.1, len(columns) - 0.7))
        axes.spines[:].set_visible(False)

    return plot(draw, 10.5, 3.6)


def _finish(figure: Figure) -> None:
    axes = figure.axes[0]
    low, high = axes.get_ylim()
    axes.set_ylim(top=min(high, 1 + (high - low) / 20))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)


def _ordered(scale: Scale) -> bool:
    """Whether a line between neighbours means something: it does for 1, 2, all, and not for mlp, rff."""
    return type(scale.distinct[0]) in (int, float)
