"""Label columns that a recipe makes from grades. They follow the grades through every `--extend`."""

import fnmatch
import itertools
from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.config.shards import Grouping
from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.sheets import heading
from embryo_dist.shards.manifest import OWN_COLUMNS
from embryo_dist.terminal import say

ClassMaps = Mapping[str, Grouping]

PATIENTS_A_GRADE = 3
"""With fewer, one column decides another by chance."""


def group_grades(table: pd.DataFrame, classes: ClassMaps) -> pd.DataFrame:
    """Add the columns that `classes` make, and say which grades none of their classes has."""
    for name, grouping in classes.items():
        column = heading(grouping.column)
        if column not in table:
            raise UserError(f"The class map {name} reads a column {column}: {nearest(column, table.columns)}")
        if heading(name) in OWN_COLUMNS:
            raise UserError(f"samples.csv has its own column {name}: give the class map another name.")
    made = class_columns(table, classes)
    for name, grouping in classes.items():
        grades = table[heading(grouping.column)]
        if len(left := grades[(grades != "") & (made[heading(name)] == "")]):
            shown = ", ".join(sorted(set(left))[:10])
            say(f"{len(left)} embryos get no {name}: no class has the grade {shown}.")
    return table.assign(**made)


def class_columns(table: pd.DataFrame, classes: ClassMaps) -> dict[str, pd.Series]:
    made = {}
    for name, grouping in classes.items():
        grades = table[heading(grouping.column)]
        found = {grade: grade and _class_of(grade, grouping.values.items()) for grade in set(grades)}
        made[heading(name)] = grades.map(found)
    return made


def _class_of(grade: str, classes: Iterable[tuple[str, tuple[str, ...]]]) -> str:
    grade = grade.replace(" ", "")
    for name, grades in classes:
        if any(fnmatch.fnmatchcase(grade, spelt.lower().replace(" ", "")) for spelt in grades):
            return name.lower()
    return ""


def inherited(old: ClassMaps, given: ClassMaps, described: Collection[str]) -> dict[str, Grouping]:
    """The maps of a build. An old one holds unless it is given anew, or the table now has its column."""
    kept = {
        name: grouping
        for name, grouping in old.items()
        if name not in described or name == heading(grouping.column)
    }
    return kept | {heading(name): grouping for name, grouping in given.items()}


def check_unrecorded(earlier: pd.DataFrame, merged: pd.DataFrame, labels: list[str], fresh: set[str]) -> None:
    """Format 1 kept no class maps. Refuse new grades that leave behind a column which the old ones decided.

    `fresh` are the columns that this build reads or makes.
    """
    for grade, name in itertools.product(fresh.intersection(labels), set(labels) - fresh):
        pairs = earlier.loc[earlier[grade] != "", [grade, name]].drop_duplicates()
        few = PATIENTS_A_GRADE * len(pairs) <= earlier["patient"].nunique()
        if few and pairs[grade].is_unique and pairs[name].nunique() > 1:
            graded = merged[merged[grade] != ""]
            if (graded[grade].map(pairs.set_index(grade)[name]) != graded[name]).any():
                raise UserError(
                    f"In the old shards {name} follows {grade}, and they do not record how: "
                    f"give the recipe's `classes` again, or add the column {name} to the table."
                )
