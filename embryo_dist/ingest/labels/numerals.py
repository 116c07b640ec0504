"""Numbers in a table, with a decimal point or comma, and with or without marks between thousands."""

import re
from collections.abc import Iterable
from decimal import Decimal

_FORMS = {
    ".": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([, '\u2019]\d{3})+)(\.\d+(e[-+]\d\d?)?)?"),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. '\u2019]\d{3})+)(,\d+(e[-+]\d\d?)?)?"),
}


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The decimal marks that some text can only be read with: 35,5 shows one, and 1,250 none."""
    fits = ([mark for mark, form in _FORMS.items() if form.fullmatch(text)] for text in texts)
    return {marks[0] for marks in fits if len(marks) == 1}


def reads_two_ways(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", text))


def plain(text: str, mark: str | None = None) -> str:
    """A number as in 1250.5, and any other text as it is. The comma or point of 1,250 is a decimal mark,
    unless `mark` is the other one."""
    if text.lstrip("+-").isdigit():
        return text
    for decimal in sorted(_FORMS, key=lambda decimal: decimal != mark if mark else decimal not in text):
        if _FORMS[decimal].fullmatch(text):
            digits = re.sub(rf"[^\de+{decimal}-]", "", text).replace(",", ".")
            return format(Decimal(digits).normalize(), "f")
    return text
