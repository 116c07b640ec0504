"""The CSV files we write. A cell that a spreadsheet would run as a formula is stored as text."""

import re
from pathlib import Path
from typing import IO

import pandas as pd

from embryo_dist.files import atomic

# Apostrophes already in front count too, so that reading can take off exactly the one we add.
_FORMULA = r"'*(?![+-]\d+(?:\.\d+)?\Z)[=+\-@\t\r]"
_UNGUARDED = re.compile(rf"^(?={_FORMULA})")
_GUARD = re.compile(rf"^'(?={_FORMULA})")


def write_table(table: pd.DataFrame, path: Path) -> None:
    def guard(cell: object) -> object:
        return _UNGUARDED.sub("'", cell) if isinstance(cell, str) else cell

    text = table.select_dtypes(exclude=["number", "bool"]).columns
    guarded = table.assign(**{name: table[name].astype(object).map(guard) for name in text})
    with atomic(path) as scratch:
        guarded.rename(columns=guard).to_csv(scratch, index=False, lineterminator="\r\n")


def read_table(source: Path | IO[bytes]) -> pd.DataFrame:
    """Read back what `write_table` wrote, every cell as text and a blank as ""."""
    table = pd.read_csv(source, dtype=str, keep_default_na=False)
    return table.replace(_GUARD, "", regex=True).rename(columns=lambda name: _GUARD.sub("", name))
