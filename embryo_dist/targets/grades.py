"""The field's spellings of grades and outcomes, and which of them is the better."""

import re
from collections.abc import Collection, Sequence

import pandas as pd

Merit = tuple[int, ...]
"""Sorts the values of one scale, worst first."""

GARDNER_PARTS = ("expansion", "icm", "te")
_GARDNER = r"^(?:bl? ?)?(?P<expansion>[1-6])[ ,./-]*(?:(?P<icm>[a-dx])[ ,./+-]*(?P<te>[a-dx])[ +-]*)?$"
"""An early blastocyst has no letters, and x stands for one that could not be judged.
Letters alone are no grade: CB and XB are stages."""
LEAST_GARDNER = 0.2
"""The share of a column that must be whole grades. Many embryos never become blastocysts."""

_YES = ("1", "1.0", "true", "t", "yes", "y", "positive", "pos", "+", "+ve")
_NO = ("0", "0.0", "-1", "false", "f", "no", "n", "negative", "neg", "-", "-ve")
_GOOD = (
    "good", "high", "viable", "usable", "useable", "suitable", "transferable", "competent", "normal",
    "blastocyst", "blast", "euploid", "2pn", "fertilised", "fertilized", "implanted", "implantation",
    "pregnant", "pregnancy", "clinical pregnancy", "ongoing pregnancy", "live birth", "livebirth", "lb",
    "success", "successful", "kidp",
)  # fmt: skip
_BAD = (
    "poor", "bad", "low", "abnormal", "arrest", "arrested", "degenerate", "degenerated", "discard",
    "discarded", "dead", "aneuploid", "miscarriage", "fail", "failed", "failure", "kidn",
)  # fmt: skip
_LEVELS = {
    -2: ("very poor", "very low", "worst"),
    -1: _BAD + _NO,
    0: ("fair", "average", "medium", "moderate", "intermediate", "mosaic"),
    1: _GOOD + _YES,
    2: ("very good", "very high"),
    3: ("excellent", "top", "best"),
}
_OUTCOMES = {word: level for level, words in _LEVELS.items() for word in words}

_NEUTRAL = ("quality", "grade", "embryo", "prognosis")
_NOT = r"(?:non|not|no|un|in) ?"
_DISEASE = r"(?:cancer|tumou?r|malignant|gleason ?([3-5]))"
_FAULT = re.compile(
    rf"\b(?:{'|'.join(_BAD)}|{_NOT}(?:{'|'.join(_GOOD)})|risk|loss)\b|aneuploid|mosaic|fragment|multinucl"
)
"""Names something of which more is worse."""


def merits(names: Collection[str], column: str) -> dict[str, Merit] | None:
    """The merit of each of a column's values, if all are of one scale that we know."""
    words = [_plain(name) for name in names]
    # `yes` is no good news in a column `arrested`, nor `high` in `fragmentation`.
    if _FAULT.search(_plain(column)) and set(words) & {*_YES, "high", "low"}:
        return None
    for scale in (_outcomes, _findings, _letters, _gardner, _signs):
        if len(found := scale(words)) == len(names):
            return dict(zip(names, found, strict=True))
    return None


def best_class(names: Collection[str], column: str) -> str | None:
    """The one of a column's classes that is better than all others, if their spelling shows it."""
    found = merits(names, column) or {}
    top = max(found.values(), default=None)
    best = [name for name in found if found[name] == top]
    return best[0] if len(best) == 1 else None


def worst_first(names: Collection[str], column: str) -> tuple[str, ...] | None:
    """A column's values in order, if they are letter grades or Gardner's stages of expansion."""
    if re.fullmatch(r"(\w+ )?exp(ansion)?( \w+)?", _plain(column)) and set(names) <= set("123456"):
        return tuple(sorted(names))
    found = dict(zip(_letters([_plain(name) for name in names]), names, strict=False))
    return tuple(found[merit] for merit in sorted(found)) if len(found) == len(names) else None


def is_gardner(cells: pd.Series) -> bool:
    """Whether it has many grades like `4AB`. Others, such as `morula`, count as blank in all three parts."""
    return bool(_gardner_parts(cells[cells != ""]).notna().all(axis=1).mean() >= LEAST_GARDNER)


def gardner_part(cells: pd.Series, part: str) -> pd.Series:
    return _gardner_parts(cells)[part].fillna("").replace("x", "")


def _gardner_parts(cells: pd.Series) -> pd.DataFrame:
    return (
        cells.str.casefold().str.replace("[\N{MINUS SIGN}\N{EN DASH}]", "-", regex=True).str.extract(_GARDNER)
    )


def _plain(name: str) -> str:
    """`Non-Viable_embryo` as `non viable`. A dash that is a minus sign stays."""
    text = re.sub("[\N{MINUS SIGN}\N{EN DASH}]", "-", name.casefold())
    text = re.sub(r"[_()]|(?<=[a-z]{2})-(?=[a-z]{3})|(?<=grade)-", " ", text)
    return " ".join(word for word in text.split() if word not in _NEUTRAL)


def _matches(pattern: str, words: Sequence[str]) -> list[re.Match[str]]:
    return [found for word in words if (found := re.fullmatch(pattern, word))]


def _sign(marks: str) -> int:
    return marks.count("+") - marks.count("-")


# Each scale gives the merits of those of `words` that are on it.


def _outcomes(words: Sequence[str]) -> list[Merit]:
    found = _matches(f"({_NOT})??({'|'.join(map(re.escape, _OUTCOMES))})", words)
    # `not poor` is above poor, and nothing says that it is above fair or good.
    return [(min(-_OUTCOMES[each[2]], 0) if each[1] else _OUTCOMES[each[2]],) for each in found]


def _findings(words: Sequence[str]) -> list[Merit]:
    """In pathology, the score is that of the disease."""
    found = _matches(f"({_DISEASE})|benign|normal|healthy|{_NOT}{_DISEASE}", words)
    return [(bool(each[1]), int(each[2] or 0)) for each in found]


def _letters(words: Sequence[str]) -> list[Merit]:
    """A is best. With no letter between them, E beside A may be euploid beside aneuploid."""
    last = "f" if set(words) & set("bcd") else "d"
    found = _matches(f"([a-{last}])([+-]?)", words)
    return [(-ord(each[1]), _sign(each[2])) for each in found]


def _gardner(words: Sequence[str]) -> list[Merit]:
    """By the sum of the two letters, then by expansion."""
    found = _matches("([1-6]?) ?([a-d])[+-]? ?([a-d])[+-]?", words)
    return [(-ord(each[2]) - ord(each[3]), int(each[1] or 0), _sign(each[0])) for each in found]


def _signs(words: Sequence[str]) -> list[Merit]:
    """One thing with two signs: `KID+` and `KID-`, `hCG positive` and `hCG negative`."""
    found = _matches(r"(.+?) ?(?:(\+|\+ve|pos|positive)|-|-ve|neg|negative)", words)
    if len({each[1] for each in found}) != 1 or _FAULT.search(found[0][1]):
        return []
    return [(bool(each[2]),) for each in found]
