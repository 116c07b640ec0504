import re

import numpy as np
import pandas as pd
import pytest

from embryo_dist.errors import UserError
from embryo_dist.targets.columns import grades, groups


@pytest.mark.parametrize(
    ("best_first", "wanted"),
    [
        (["10", "9,5", "2.5", "-1"], "grade"),
        (["a", "B", "c", "d"], "Grade"),
        (["5aa", "3aa", "4ab", "1b-b-", "4cc"], "grade"),
        (["good", "fair", "poor"], "grade=Good, fair,poor"),
        (["excellent", "good", "fair", "poor"], "grade"),
        (["1", "2", "3"], "grade=1,2,3"),
    ],
)
def test_grades_are_put_in_order(best_first, wanted):
    found, _ = grades(pd.DataFrame({"grade": [*best_first, ""]}), wanted)
    assert (np.diff(found[:-1]) < 0).all()
    assert np.isnan(found.iloc[-1])


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("grade", "grade=BEST,...,WORST"),
        ("grade=good,poor,early", "leaves out the grade FAIR"),
        ("grad", "mean grade"),
    ],
)
def test_grades_of_unknown_order_are_refused(wanted, message):
    with pytest.raises(UserError, match=message):
        grades(pd.DataFrame({"grade": ["good", "fair", "poor", "early"]}), wanted)


def test_a_measurement_is_banded_and_a_blank_is_a_group():
    found = groups(pd.DataFrame({"age": ["", *map(str, range(41, 25, -1))]}), "Age")
    assert found.value_counts(sort=False).to_dict() == {
        "26 to 29": 4, "30 to 33": 4, "34 to 37": 4, "38 to 41": 4, "(blank)": 1,
    }  # fmt: skip


def test_numbered_clinics_stay_apart_and_in_order():
    names = [str(number) for number in range(1, 13)]
    assert list(groups(pd.DataFrame({"clinic": names[::-1]}), "clinic").cat.categories[:12]) == names


@pytest.mark.parametrize("name", ["patient", "embryo", "surname", "record"])
def test_ids_are_not_the_names_of_groups(name):
    people = np.arange(24) // 2
    samples = pd.DataFrame({
        "patient": people + 700,
        "embryo": [f"e7{n:02}" for n in range(24)],
        "surname": [f"smith7{n:02}" for n in people],
        "record": people + 4_700_000,
    }).astype(str)  # fmt: skip
    found = groups(samples, name)
    assert found.name == name and all(re.fullmatch(r"no\. \d\d?", group) for group in found)
    assert list(found.factorize()[0]) == list(samples[name].factorize()[0])


def test_a_column_of_identifiers_is_refused():
    with pytest.raises(UserError, match="at most 100"):
        groups(pd.DataFrame({"embryo": [f"e{n}" for n in range(101)]}), "embryo")
