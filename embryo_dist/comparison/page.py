"""The page of a comparison, with figures 3, 4 and 5 of Rymarczyk et al."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from embryo_dist.comparison.findings import LEVEL, p_value, sensitivity_findings, svcca_findings
from embryo_dist.comparison.measure import Measurements
from embryo_dist.comparison.perturbations import Perturbation
from embryo_dist.comparison.selection import Selection
from embryo_dist.config.comparison import CompareConfig
from embryo_dist.models.encoder import as_images
from embryo_dist.models.saved import Card
from embryo_dist.reports.page import COLOURS, GREY, picture, plot, write_page
from embryo_dist.shards.reading import Shards


def write_comparison(
    path: Path,
    config: CompareConfig,
    cards: Sequence[Card],
    shards: Shards,
    selection: Selection,
    grid: Sequence[Perturbation],
    measured: Measurements,
    patients: pd.DataFrame,
    sensitivity: pd.DataFrame,
) -> None:
    write_page(
        Path(__file__).with_name("comparison.html"),
        path,
        shards.manifest,
        notes=selection.notes,
        splits=[{"train": "training", "val": "validation"}.get(split, split) for split in config.splits],
        models=list(zip("AB", config.runs, cards, measured.spreads, strict=True)),
        stack=any(how.name.startswith("plane") for how in grid),
        images=len(selection.rows),
        units={how.name: how.unit for how in grid},
        p=p_value,
        level=LEVEL,
        tests=sensitivity.replace({np.nan: None}).to_dict("records"),
        sensitivity_findings=sensitivity_findings(sensitivity),
        svcca_findings=svcca_findings(measured.svcca),
        examples=_examples(shards, selection.rows[0], grid),
        differences=plot(lambda figure: _draw_differences(figure, patients, sensitivity), 9.6, 3.8),
        similarities=plot(lambda figure: _draw_similarities(figure, measured.svcca), 7.2, 3.6),
        layers=measured.svcca.query("pair == 'A vs B'")["modules"].tolist(),
    )


def _examples(shards: Shards, row: int, grid: Sequence[Perturbation]) -> list[dict[str, Any]]:
    """Figure 3: one image, as it is and at each strength of each perturbation."""
    image = as_images(torch.as_tensor(shards.read(np.array([row]))))

    def shown(images: Tensor) -> str:
        pixels = (images[0] * 255).round().to(torch.uint8).permute(1, 2, 0).numpy()
        channels = pixels.shape[2]  # Planes become colours: the central one alone would hide their change.
        return picture(pixels[..., [0, channels // 2, channels - 1]])

    return [
        {
            "name": name,
            "unit": unit,
            "images": [(0, shown(image)), *((how.strength, shown(how(image))) for how in own)],
        }
        for (name, unit), own in itertools.groupby(grid, lambda how: (how.name, how.unit))
    ]


def _draw_differences(figure: Figure, patients: pd.DataFrame, sensitivity: pd.DataFrame) -> None:
    """Figure 4: the patients' differences, coloured by the model that is shown to be more sensitive."""
    by_name = sensitivity.groupby("perturbation", sort=False)
    differences = patients.groupby(["perturbation", "strength"])["difference"]
    panels = figure.subplots(1, len(by_name), sharey=True)
    for axes, (name, tests) in zip(panels, by_name, strict=True):
        axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
        for place, test in enumerate(tests.itertuples()):
            colour = COLOURS[int(test.effect_size < 0)] if test.p_holm < LEVEL else GREY
            axes.boxplot(
                differences.get_group((name, test.strength)),
                positions=[place],
                tick_labels=[f"{test.strength:g}"],
                widths=0.6,
                patch_artist=True,
                boxprops={"facecolor": (colour, 0.35), "edgecolor": colour},
                medianprops={"color": colour, "linewidth": 2},
                whiskerprops={"color": colour},
                showcaps=False,
                flierprops={"marker": ".", "markersize": 3, "markeredgecolor": colour},
            )
        axes.set(title=str(name).capitalize(), xlabel="Strength")
    panels[0].set_ylabel("← B moves more | A moves more →")


def _draw_similarities(figure: Figure, svcca: pd.DataFrame) -> None:
    """Figure 5."""
    axes = figure.subplots()
    layers = svcca.pivot(index="layer", columns="pair", values="similarity")
    for pair, colour in {"A vs B": COLOURS[2], "A vs random": COLOURS[0], "B vs random": COLOURS[1]}.items():
        axes.plot(layers[pair], "o-", color=colour, label=pair)
        axes.plot(layers[f"{pair}, shuffled"], ":", color=colour, label=f"{pair}, shuffled")
    axes.set(xlabel="Layer", xticks=layers.index, ylabel="SVCCA similarity", ylim=(0, 1.03))
    figure.legend(loc="outside right center")
