"""Dates in a label table. The order of day and month is taken from the whole column, never from one cell."""

import datetime
import re
from collections.abc import Collection

from embryo_dist.errors import UserError

_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME_OF_DAY = re.compile(r"[ t]\d\d?:\d\d.*")
_EXCEL_EPOCH = datetime.date(1899, 12, 30)


def read_dates(texts: Collection[str], column: str) -> dict[str, datetime.date]:
    """The day that each text means, or a message if no one order, or more than one, fits them all."""
    if all(re.fullmatch(r"[3-5]\d{4}(\.\d+)?", text) for text in texts):
        return {text: _EXCEL_EPOCH + datetime.timedelta(int(text[:5])) for text in texts}
    readings = [{text: day for text in texts if (day := _day(text, order))} for order in _ORDERS]
    whole = [days for days in readings if len(days) == len(texts)]
    if not whole:
        odd = min(set(texts) - max(readings, key=len).keys())
        raise UserError(f"Column {column} has {odd!r}: write all its dates as in 2023-06-30.")
    if unclear := [text for text in texts if whole[0][text] != whole[-1][text]]:
        raise UserError(
            f"In column {column}, {min(unclear)} could have the day or the month first: "
            "write dates as in 2023-06-30."
        )
    return whole[0]


def in_iso_form(texts: Collection[str]) -> dict[str, str]:
    """Each text as in 2023-06-30, if together they are plainly days; otherwise nothing."""
    if not all(":" not in text and any(_day(text, order) for order in _ORDERS) for text in texts):
        return {}
    try:
        return {text: day.isoformat() for text, day in read_dates(texts, "").items()}
    except UserError:  # As labels they serve as they are.
        return {}


def _day(text: str, order: str) -> datetime.date | None:
    try:
        return datetime.datetime.strptime(re.sub(r"[-/., ]+", " ", _TIME_OF_DAY.sub("", text)), order).date()
    except ValueError:
        return None
