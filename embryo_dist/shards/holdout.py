"""A test split that is one clinic, or everything after a date."""

import datetime
import re

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.shards.labels import tidy
from embryo_dist.shards.sheets import heading

_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?:[ t].*)?")


def held_out(roster: pd.DataFrame, where: str | None, after: str | None) -> pd.Series:
    """Whether each embryo belongs to the test split that `--test-where` or `--test-after` describes."""
    rule = f"--test-where {where}" if where else f"--test-after {after}"
    name, _, value = (where or after or "").rpartition("=")
    column = heading(name or "date")
    if column not in roster:
        raise UserError(f"{rule} needs a column {column}: {nearest(column, roster.columns)}")
    values = tidy(roster[column])
    if (values == "").any():
        raise UserError(f"Embryo {(values == '').idxmax()} has no {column}, which {rule} needs: fill it in.")
    if where:
        held = values == tidy(pd.Series([value]))[0]
    else:
        try:
            last = datetime.date.fromisoformat(value)
        except ValueError:
            raise UserError(f"--test-after cannot be {value}: write the day as in 2023-06-30.") from None
        held = values.map({text: day > last for text, day in _dates(set(values), column).items()})
    if held.all() or not held.any():
        seen = ", ".join(sorted(set(values))[:8])
        raise UserError(f"{rule} holds out {'every' if held.all() else 'no'} embryo: {column} has {seen}.")
    if (clash := (roster["split"] != "") & (held != (roster["split"] == "test"))).any():
        embryo = clash.idxmax()
        raise UserError(
            f"Embryo {embryo} is already in {roster.at[embryo, 'split']}, against {rule}: drop one."
        )
    return held


def _dates(texts: set[str], column: str) -> dict[str, datetime.date]:
    """Read a column's dates in the one order of day, month and year that fits them all."""
    readings = []
    for order in ((1, 2, 3), (3, 2, 1), (3, 1, 2)):
        days = {text: _date(text, order) for text in texts}
        readings.append({text: day for text, day in days.items() if day})
    whole = [days for days in readings if len(days) == len(texts)]
    if not whole:
        odd = min(texts - max(readings, key=len).keys())
        raise UserError(f"Column {column} has {odd!r}, unlike its other dates: write them as in 2023-06-30.")
    if odd_ones := [text for text in texts if whole[0][text] != whole[-1][text]]:
        raise UserError(
            f"In column {column}, {min(odd_ones)} could have the day or the month first: "
            "write dates as in 2023-06-30."
        )
    return whole[0]


def _date(text: str, order: tuple[int, int, int]) -> datetime.date | None:
    found = _DATE.fullmatch(text)
    try:
        return datetime.date(*map(int, found.group(*order))) if found and len(found[order[0]]) == 4 else None
    except ValueError:
        return None
