"""Read a clinic's own columns: as groups to report on, or as grades to compare the model with."""

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import TRAILING_COLUMNS
from embryo_dist.targets.grades import merits
from embryo_dist.targets.scores import IDENTIFIERS

MOST_GROUPS = 100
MOST_UNBANDED = 8
LEAST_ID = 10_000
"""A column of smaller numbers is a measurement, even if no two patients share one."""
BLANK = "(blank)"


def column(samples: pd.DataFrame, name: str) -> pd.Series:
    known = [title for title in samples if title not in ("key", "hpi", *TRAILING_COLUMNS)]
    if name.strip().lower() not in known:
        raise UserError(f"These shards have no column {name}: {nearest(name, known)}")
    return samples[name.strip().lower()]


def groups(samples: pd.DataFrame, name: str) -> pd.Series:
    """Each sample's group, as an ordered category. A measurement, such as an age, is cut at its quartiles."""
    cells = column(samples, name)
    numbers = _numbers(cells)
    if _are_ids(samples, cells, numbers):  # Numbered, as the groups' names go into results.json.
        numbers = pd.Series(cells.where(cells != "").factorize()[0] + 1, cells.index)
        cells = numbers.map("no. {}".format).where(cells != "", "").rename(cells.name)
    elif numbers is not None and numbers.nunique() > MOST_UNBANDED and not _are_codes(cells):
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
    if (numbers := _numbers(cells)) is not None:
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


def _numbers(cells: pd.Series) -> pd.Series | None:
    """The cells as numbers, if all but the blanks are."""
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    return numbers if np.isfinite(numbers[cells != ""]).all() else None


def _are_ids(samples: pd.DataFrame, cells: pd.Series, numbers: pd.Series | None) -> bool:
    """Whether the column is one of ids: by its name, or as no two patients share one of its words."""
    if cells.name in IDENTIFIERS:
        return True
    if "patient" not in samples or (numbers is not None and not (numbers.dropna() >= LEAST_ID).all()):
        return False
    return bool((samples["patient"][cells != ""].groupby(cells).nunique() == 1).all())


def _are_codes(cells: pd.Series) -> bool:
    """Whether the numbers only name things, as clinics 1 to 12 or 007 do."""
    named = any(word in str(cells.name) for word in ("clinic", "site", "centre", "center", "incubator"))
    return named or bool(cells.str.match(r"0\d").any())
