"""Read a clinic's own columns: as numbers, as groups to report on, or as grades to compare a model with."""

import re

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import TRAILING_COLUMNS
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.grades import gardner_part, merits

IDENTIFIERS = ("embryo", "patient", "cycle", "slide")
BANDS = 8
MOST_GROUPS = 100
MOST_UNBANDED = 8
LEAST_ID = 10_000
"""A column of smaller numbers is a measurement, even if no two patients share one."""
BLANK = "(blank)"
UNKNOWN = frozenset({
    "unknown", "unk", "not known", "missing", "pending", "not available", "not recorded", "not assessed",
    "not graded", "ungraded", "no result", "lost to follow-up", "lost to follow up",
})  # fmt: skip
"""Words for a blank."""
_CODED = re.compile(
    r"(?<![a-z])(clinic|site|cent(re|er)|hospital|lab|incubator|embryologist)(id|no)?(?![a-z])"
)


def column(samples: pd.DataFrame, name: str) -> pd.Series:
    known = [title for title in samples if title not in ("key", "hpi", *TRAILING_COLUMNS)]
    if name.strip().lower() not in known:
        raise UserError(f"These shards have no column {name}: {nearest(name, known)}")
    return samples[name.strip().lower()]


def read_column(samples: pd.DataFrame, name: str, gardner: str | None = None) -> pd.Series:
    """A model's target or covariate: a column, or a part of the column of Gardner grades."""
    if gardner in samples:
        return gardner_part(samples[gardner], name)
    if name not in samples:
        raise UserError(f"There is no column {gardner or name}, which the model needs: add it to the labels.")
    return samples[name]


def without_unknown(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.isin(UNKNOWN), "")


def read_numbers(cells: pd.Series) -> Floats:
    """NaN for a blank. Any other cell that is not a number is refused."""
    numbers = parse_numbers(cells)
    if len(wrong := cells[numbers.isna() & (without_unknown(cells) != "")]):
        raise UserError(
            f"Column {cells.name} should hold numbers, and has {wrong.iloc[0]}: correct or blank it."
        )
    return np.asarray(numbers)


def bands(numbers: Floats) -> Floats:
    """Each number's quantile, from 0 to `BANDS` - 1. Equal numbers share one, and NaN stays."""
    ranks = pd.Series(numbers).rank()
    return np.asarray((ranks - 0.5) * BANDS // ranks.count())


def groups(samples: pd.DataFrame, name: str) -> pd.Series:
    """Each sample's group, as an ordered category. A measurement, such as an age, is cut at its quartiles."""
    cells = column(samples, name)
    numbers = as_numbers(cells)
    if are_ids(samples, cells, numbers):  # Numbered, as the groups' names go into results.json.
        numbers = pd.Series(cells.where(cells != "").factorize()[0] + 1, cells.index)
        cells = numbers.map("no. {}".format).where(cells != "", "").rename(cells.name)
    elif numbers is not None and numbers.nunique() > MOST_UNBANDED and not are_codes(cells):
        bands = numbers.groupby(pd.qcut(numbers, 4, labels=False, duplicates="drop"))
        lows, highs = bands.transform("min"), bands.transform("max")
        cells = (lows.map("{:g}".format) + " to " + highs.map("{:g}".format)).where(numbers.notna(), "")
    order = np.argsort((cells if numbers is None else numbers).to_numpy(), kind="stable")
    names = [value for value in cells.iloc[order].unique() if value]
    if len(names) > MOST_GROUPS:
        raise UserError(
            f"Column {name} has {len(names)} values, and --subgroups takes at most {MOST_GROUPS}: "
            "add a coarser column to the label table."
        )
    return cells.replace("", BLANK).astype(pd.CategoricalDtype([*dict.fromkeys([*names, BLANK])]))


def grades(samples: pd.DataFrame, wanted: str) -> tuple[pd.Series, str | None]:
    """The column that `--against` names, as numbers that rise with the grade (NaN for a blank).

    Also says how it was ordered, or None for plain numbers, which may run either way.
    """
    name, _, listed = wanted.partition("=")
    cells = column(samples, name).str.strip().str.upper()
    given = cells[cells != ""]
    if listed:
        order = [grade.strip().upper() for grade in listed.split(",")]
        if missing := sorted(set(given) - set(order)):
            raise UserError(f"--against {wanted} leaves out the grade {missing[0]}: list every grade.")
        return given.map(lambda grade: -order.index(grade)).reindex(cells.index), f"best first: {listed}"
    if (numbers := as_numbers(cells)) is not None:
        return numbers, None
    if known := merits(set(given), name):
        levels = sorted(set(known.values()))
        rank = given.map({grade: levels.index(merit) for grade, merit in known.items()})
        best_first = sorted(sorted(known), key=known.__getitem__, reverse=True)
        return rank.reindex(cells.index), f"best first: {', '.join(best_first)}"
    raise UserError(
        f"Column {name} is not all numbers or grades that we know, so give its order, best first: "
        f"--against {name}=BEST,...,WORST."
    )


def as_numbers(cells: pd.Series, lenient: bool = False) -> pd.Series | None:
    """The cells as numbers, if all but the blanks are, or with `lenient` if nearly all are."""
    numbers = parse_numbers(cells)
    return None if numbers[cells != ""].isna().mean() > (0.2 if lenient else 0) else numbers


def parse_numbers(cells: pd.Series) -> pd.Series:
    """NaN for a cell that is no number. 10% is 10."""
    text = cells.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-").str.removesuffix("%").str.strip()
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def are_ids(samples: pd.DataFrame, cells: pd.Series, numbers: pd.Series | None) -> bool:
    """Whether the column is one of ids: by its name, or as no two patients share one of its words."""
    if cells.name in IDENTIFIERS:
        return True
    measured = numbers is not None and ((numbers < LEAST_ID) | (numbers % 1 > 0)).any()
    if measured or "patient" not in samples:
        return False
    return bool((samples["patient"][cells != ""].groupby(cells).nunique() == 1).all())


def are_codes(cells: pd.Series) -> bool:
    """Whether the numbers only name things, as clinics 1 to 12 or 007 do."""
    return bool(_CODED.search(str(cells.name)) or cells.str.fullmatch(r"0\d+").any())
