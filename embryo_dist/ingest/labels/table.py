"""The label table, matched to the embryos that have images."""

import functools
import itertools
import sys
from collections.abc import Callable, Collection
from pathlib import Path

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.dates import in_iso_form
from embryo_dist.ingest.labels.id_column import read_ids
from embryo_dist.ingest.labels.numerals import decimal_marks, plain, reads_two_ways
from embryo_dist.ingest.labels.sheets import BLANKS, EMBRYO, SLIDE, WELL, Sheet, heading, read_sheet
from embryo_dist.shards.identifiers import loose
from embryo_dist.shards.manifest import OWN_COLUMNS
from embryo_dist.terminal import say

MAX_ROWS = 500_000
IDENTITY = ("patient", "cycle", "split")
"""The columns that are not labels."""

_HEADINGS = {
    "embryo": (*EMBRYO, "id"),
    "patient": ("patient", "patient id", "patient number", "patient no", "couple", "couple id"),
    "cycle": ("cycle", "cycle id", "treatment id"),
    "split": ("split",),
    "slide": SLIDE,
    "well": WELL,
}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "": ""}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


def read_labels(path: Path, source: SourceOptions, embryos: Collection[str]) -> pd.DataFrame:
    """A row for each embryo of the table, under its images' id where it has any. A blank is ""."""
    named = {heading(name): (spelt,) for name, spelt in source.columns.items()}
    headings = named | {name: spelt for name, spelt in _HEADINGS.items() if name not in named}
    sheet = read_sheet(path, headings, ["embryo", "slide"], source.sheet, _is_one_of(embryos))
    kept = [heading(name) for name in source.keep]
    for name in (*named, *kept):
        if name not in sheet.columns:
            spelt = named.get(name, [name])[0]
            raise UserError(f"{path} has no column {spelt}: {nearest(spelt, sheet.columns)}")
    table = _cells(sheet)
    ids, column = read_ids(table, source, embryos, path, is_named="embryo" in named)
    table, ids = _named_rows(table, ids, path)
    unwanted = {"embryo", "slide", "well", column} - {"patient", "cycle"}
    if "id" in table and table["id"].map(loose).equals(ids.map(loose)):
        unwanted.add("id")
    table = table[
        [name for name in table if name not in unwanted and (name in (*IDENTITY, *kept) or not kept)]
    ]
    _check_numbers(table.drop(columns=list(IDENTITY), errors="ignore"), path)
    for name, cells in table.items():
        if name in ("patient", "cycle"):
            table[name] = one_spelling(cells.where(~cells.str.lower().isin(BLANKS | {"-"}), ""))
        else:
            table[name] = tidy(cells)
    if "split" in table:
        if unknown := table["split"][~table["split"].isin(_SPLITS)].to_dict():
            line, word = next(iter(unknown.items()))
            raise UserError(
                f"Row {line} of {path} has the split {word!r}: write train, val or test, or nothing."
            )
        table["split"] = table["split"].map(_SPLITS)
    taken = {name: f"table {name}" for name in table if name in OWN_COLUMNS and name not in IDENTITY}
    for name, other in taken.items():
        say(f"samples.csv has its own column {name}, so the table's is stored as `{other}`.")
    return _merge_rows(table.rename(columns=taken), ids, path)


def _is_one_of(embryos: Collection[str]) -> Callable[[str], bool]:
    spellings = functools.cache(lambda: set(map(loose, embryos)))
    return lambda cell: loose(cell) in spellings()


def _cells(sheet: Sheet) -> pd.DataFrame:
    first = itertools.islice(sheet.rows, MAX_ROWS + 1)
    rows = {line: tuple(map(sys.intern, row.values())) for line, row in first}  # Most cells repeat.
    if len(rows) > MAX_ROWS:
        raise UserError(f"{sheet.path} has more than the limit of {MAX_ROWS:,} rows: give a row an embryo.")
    if not rows:
        raise UserError(f"{sheet.path} has a header but no rows: check --labels.")
    return pd.DataFrame(list(rows.values()), list(rows), sheet.columns, dtype=str)


def _named_rows(table: pd.DataFrame, ids: pd.Series, path: Path) -> tuple[pd.DataFrame, pd.Series]:
    """Leave out a header's second row: it has no id, no number, and words that its columns never repeat."""
    if not (ids != "").any():
        raise UserError(f"No column of {path} matches the images: check the ids, and --pattern.")
    top, rest = table.iloc[0], table.iloc[1:]
    recurs = ((rest == top) & (top != "")).any(axis=None)
    if not ids.iloc[0] and not recurs and not any(cell[-1:].isdigit() for cell in top):
        say(f"Row {table.index[0]} of {path.name} names no embryo, and is taken for part of the header.")
        table, ids = rest, ids.iloc[1:]
    if (ids == "").any():
        raise UserError(
            f"Row {(ids == '').idxmax()} of {path} names no embryo: fill it in, or delete the row."
        )
    return table, ids


def _check_numbers(table: pd.DataFrame, path: Path) -> None:
    """Refuse a 1,250 or 1.250 that its column does not explain, unless it has the table's decimal mark."""
    shown = {name: decimal_marks(cell.lower() for cell in table[name].unique()) for name in table}
    usual = "," if set().union(*shown.values()) == {","} else "."
    for name in (name for name in table if not shown[name]):
        for line, cell in table[name].drop_duplicates().items():
            if reads_two_ways(cell) and usual not in cell:
                raise UserError(
                    f"Row {line} of {path} has {cell} for {name}, which could be {cell}0 or "
                    f"{plain(cell, usual)}: write the column in one such way, or leave it out with --keep."
                )


def one_spelling(ids: pd.Series) -> pd.Series:
    """P07, p7 and P7 are one patient: taking them for two could put her in two splits."""
    first: dict[str, str] = {}
    longest_first = sorted(set(ids), key=lambda name: (-len(name), name))
    return ids.map({name: first.setdefault(loose(name), name) for name in longest_first})


def tidy(values: pd.Series) -> pd.Series:
    """One spelling for one label: lower case, 35.5 for 35,50, 1 for 1.0, ISO dates, "" for no label."""

    def spell(value: str) -> str:
        value = " ".join(value.lower().split())
        return "" if value in blanks else plain(value.removesuffix("."), mark)

    distinct = set(values)
    marks = decimal_marks(value.lower() for value in distinct)
    mark = marks.pop() if len(marks) == 1 else None
    blanks = BLANKS if "+" in distinct else BLANKS | {"-", "--", "–"}
    spelt = {value: spell(value) for value in distinct}
    days = in_iso_form(set(spelt.values()) - {""})
    return values.map({value: days.get(text, text) for value, text in spelt.items()})


def _merge_rows(table: pd.DataFrame, ids: pd.Series, path: Path) -> pd.DataFrame:
    """Several rows for one embryo fill each other's blanks, and may not disagree."""
    if not ids.is_unique:
        filled = table.where(table != "")
        first = filled.groupby(ids).transform("first")
        for name in table:
            if (differs := filled[name].notna() & (filled[name] != first[name])).any():
                line = differs.idxmax()
                fix = "" if name in IDENTITY else ", or leave the column out with --keep"
                raise UserError(
                    f"Row {line} of {path} gives embryo {ids[line]} a conflicting {name} "
                    f"({table.at[line, name]} after {first.at[line, name]}): correct one{fix}."
                )
        table, ids = first.fillna("")[~ids.duplicated()], ids[~ids.duplicated()]
    return table.set_axis(pd.Index(ids, name="embryo"))
