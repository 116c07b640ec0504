"""The contact sheet: the crops that most need a look."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from embryo_dist.files import atomic
from embryo_dist.ingest.crop.cropping import resize
from embryo_dist.shards.copies import central_image
from embryo_dist.shards.reading import Pixels

MOST_CROPS, MOST_SET_ASIDE = 100, 20
COLUMNS, SIDE, CAPTION, GAP = 10, 160, 30, 4


def write_contact_sheet(
    samples: pd.DataFrame, rejections: pd.DataFrame, read: Callable[[int], Pixels], colour: bool, path: Path
) -> None:
    """The least certain crops first, and after them frames that were set aside for what they show."""

    def when(hpi: float) -> str:
        return "" if pd.isna(hpi) else f"{hpi:g} h  "

    crops = []
    for row in samples.loc[samples["confidence"].sort_values(kind="stable").index[:MOST_CROPS]].itertuples():
        found = "" if pd.isna(row.confidence) else f"x {row.x:.0f}  y {row.y:.0f}  ({row.confidence:.2f})"
        crops.append((row.embryo, when(row.hpi) + found, read(row.stored)))
    set_aside = rejections[rejections["stored"].notna()].groupby("reason").head(MOST_SET_ASIDE)
    for row in set_aside.itertuples():
        crops.append((row.embryo, f"{when(row.hpi)}LEFT OUT: {row.reason}", read(row.stored)))
    _lay_out(crops, colour, path)


def _lay_out(crops: Sequence[tuple[str, str, Pixels]], colour: bool, path: Path) -> None:
    """Lay out each crop, by its central plane, over its embryo's id and a note."""
    rows, columns = -(-len(crops) // COLUMNS), min(len(crops), COLUMNS)
    sheet = Image.new("RGB", (columns * (SIDE + GAP) + GAP, rows * (SIDE + CAPTION + GAP) + GAP), "white")
    font = ImageFont.load_default(11)
    for place, (embryo, note, pixels) in enumerate(crops):
        cell = Image.new("RGB", (SIDE, SIDE + CAPTION), "white")
        cell.paste(Image.fromarray(resize(central_image(pixels, colour), SIDE)))
        while font.getlength(embryo) > SIDE:  # Ids differ at their ends.
            embryo = embryo[1:]
        ImageDraw.Draw(cell).multiline_text((0, SIDE + 1), f"{embryo}\n{note}", "black", font, spacing=2)
        row, column = divmod(place, COLUMNS)
        sheet.paste(cell, (GAP + column * (SIDE + GAP), GAP + row * (SIDE + CAPTION + GAP)))
    with atomic(path) as scratch:
        sheet.save(scratch, "PNG", compress_level=1)
