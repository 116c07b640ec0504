"""Which column of a label table names the images: the one that matches them, whatever its heading."""

import posixpath
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.sources.listing import READERS
from embryo_dist.ingest.sources.pattern import Pattern
from embryo_dist.shards.identifiers import match
from embryo_dist.terminal import say

FEWEST_MATCHES = 5
# The ways in which the columns that we know can spell an image's id, likeliest first.
_SPELLINGS = (("embryo",), ("slide", "well"), ("slide", "embryo"), ("patient", "embryo"), ("slide",))


def read_ids(
    table: pd.DataFrame, source: SourceOptions, embryos: Collection[str], path: Path, *, is_named: bool
) -> tuple[pd.Series, str | None]:
    """Each row's embryo ("" for none), and its column if that has no heading that we know for an id.

    With `is_named`, the user has said which column it is.
    """
    spelt = [_joined(table, columns) for columns in _SPELLINGS if set(columns) <= set(table)]
    found = [(typed, _meant(typed, source, embryos)) for typed in spelt]
    blank = pd.Series("", table.index)
    typed, meant = max(found, key=lambda pair: pair[1].nunique(), default=(blank, blank.where(blank != "")))
    usual, most = meant.fillna(typed), min(len(table), len(embryos))
    if is_named or meant.nunique() == most:
        return usual, None

    # Another column must fit most of the images, and more than a few cells that could do so by chance.
    enough = max(most, min(len(table), 2 * FEWEST_MATCHES)) / 2
    rivals = {}
    for name in table.columns.difference(["embryo", "well"]):
        if table[name].nunique() > enough:
            other = _meant(table[name], source, embryos)
            # And more than the usual column: twice as many, if the two disagree.
            agrees = other[meant.notna()].equals(meant.dropna())
            if other.nunique() > max(enough, meant.nunique() * (1 if agrees else 2)):
                rivals[name] = other
    if not rivals:
        return usual, None
    best = max(rivals, key=lambda name: (rivals[name].nunique(), name != "patient"))
    unsure = [name for name, other in rivals.items() if (other.notna() & other.ne(rivals[best])).any()]
    if unsure or (_counts_rows(table[best]) and (typed != "").any()):
        raise UserError(
            f"In {path}, either {best} or {unsure[0] if unsure else 'another column'} could name the images: "
            "say which with `columns: {embryo: HEADING}` in --config, and check --pattern."
        )
    say(f"The column {best} of {path.name} matches the images, so it is taken for the embryo.")
    return rivals[best].fillna(table[best]), best


def _joined(table: pd.DataFrame, columns: tuple[str, ...]) -> pd.Series:
    typed = table[columns[0]] if len(columns) == 1 else table[columns[0]] + "_" + table[columns[1]]
    return typed.where((table[list(columns)] != "").all(axis=1), "")


def _meant(typed: pd.Series, source: SourceOptions, embryos: Collection[str]) -> pd.Series:
    """The embryo that each cell names, by its id or by the path of one of its files; NaN for none."""
    meant = match(typed, embryos)
    pattern = Pattern(source.pattern) if source.pattern else None
    files = {}
    for cell in set(typed) - meant.keys():
        path = cell.replace("\\", "/")
        fields = pattern and pattern.match(path)
        stem, suffix = posixpath.splitext(name := posixpath.basename(path))
        files[cell] = fields.get("embryo", "") if fields else stem if suffix.lower() in READERS else name
    files = {cell: name for cell, name in files.items() if name != cell}
    by_file = match(files.values(), embryos)
    meant |= {cell: by_file[name] for cell, name in files.items() if name in by_file}
    return typed.map(meant).astype(object)


def _counts_rows(cells: pd.Series) -> bool:
    """Such a column matches any images that are numbered, by chance."""
    return any(list(cells) == [str(first + row) for row in range(len(cells))] for first in (0, 1))
