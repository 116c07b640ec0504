"""Which kind of target a column becomes, and which of its cells are read."""

import numpy as np
import pytest

from embryo_dist.errors import UserError
from tests.targets.tables import cells, choose, shards_of


@pytest.mark.parametrize(
    ("column", "worst_first", "options", "kind"),
    [
        ("grade", "c, b-, b, b+, a", {}, "ordinal"),
        ("grade", "grade c, grade b, grade a", {}, "ordinal"),
        ("expansion", "2, 3, 5", {}, "ordinal"),
        ("grade", "3, 2, 1", {"order": "Grade=1, 2,3"}, "ordinal"),
        ("grade", "poor, fair, good", {"order": "grade=Good,Fair,Poor"}, "ordinal"),
        ("grade", "ii, i", {"order": "grade=I,II"}, "binary"),
        ("grade", "b, a", {}, "binary"),
        ("grade", "b, c, a", {"positive": "A"}, "multiclass"),
        ("grade", "3bb, 4ab, 4aa", {"positive": "4AA"}, "multiclass"),
        ("grade", "fair, poor, good", {}, "multiclass"),
    ],
)
def test_grades_are_ordered_where_their_spelling_or_the_user_says_how(
    column, worst_first, options, kind, tmp_path
):
    names = worst_first.split(", ")
    [target] = choose(shards_of(tmp_path, **{column: names}), **options).targets
    assert (target.kind, list(target.classes)) == (kind, names)


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ("123", {}, "--order grade=BEST,...,WORST, estimate them with --numeric grade, or"),
        ("123", {"order": "grade=1,2"}, "leaves out the grade 3"),
        ("123", {"order": "grade=1,2,3", "positive": "1"}, "leave out --positive"),
        ("123", {"task": "grade", "order": "grad=1,2,3"}, "did you mean grade"),
        (["1.5", "2", ">40"], {"numeric": "grade"}, "should hold numbers, and has >40"),
        (["1.5", "2", "inf"], {"numeric": "grade"}, "has inf"),
        (np.arange(180).astype(str), {}, "180 different numbers: to estimate it, add --numeric grade.$"),
    ],
)
def test_what_is_unclear_is_asked(written, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        choose(shards_of(tmp_path, grade=list(written)), **options)


def test_numbers_are_read_in_the_usual_spellings(tmp_path):
    written = ["35,5", "1e-09", "\N{MINUS SIGN}2", "10 %", "unknown", ""]
    task = choose(shards_of(tmp_path, size=written), numeric="Size")
    assert sorted(task.targets[0].labels(task.samples(task.rows("all")))) == [-2, 1e-9, 10, 35.5]


def test_gardner_grades_are_parted_and_the_rest_is_counted(tmp_path):
    parted = {
        "4ab": "4 a b", "4 ab": "4 a b", "4a-b+": "4 a b", "5 b/c": "5 b c", "3-b-a": "3 b a",
        "bl3cc": "3 c c", "4xb": "4  b", "2": "2  ", "1--": "1  ", "": "  ",
    }  # fmt: skip
    others = ["eb", "eb", "morula", "morula", "morula", "cb", "xb", "4a", "4ab/4bb", "ask mrs smith"]
    task = choose(shards_of(tmp_path, grade=[*parted, *others]))
    parts = [cells(task, target.name) for target in task.targets]
    assert [" ".join(each) for each in zip(*parts, strict=True)] == [*parted.values(), *["  "] * len(others)]
    assert list(map(str, task.targets)) == [
        "expansion (1 < 2 < 3 < 4 < 5)",
        "icm (c < b < a)",
        "te (c < b < a)",
    ]
    assert task.notes == (
        "Column grade is no Gardner grade for 10 embryos, such as morula, eb: read as blank.",
    )


def test_a_part_of_a_gardner_grade_takes_a_positive_class_beside_another_task(tmp_path):
    shards = shards_of(tmp_path, grade=["4aa", "3bb", "2cc"], kid=["yes", "no", "unknown"])
    task = choose(shards, task=["grade", "kid"], positive="A")
    assert [target.kind for target in task.targets] == ["ordinal", "multiclass", "multiclass", "binary"]
    assert cells(task, "icm") == list("abc")


def test_a_part_of_the_only_gardner_column_can_be_named(tmp_path):
    grades = ["4aa", "3bb", "2cb"] * 5
    task = choose(shards_of(tmp_path, grade=grades), task="TE", covariates="expansion")
    assert [*map(str, task.targets), *map(str, task.covariates)] == ["te (b < a)", "expansion (a number)"]
    with pytest.raises(UserError, match="no column te"):
        choose(shards_of(tmp_path, day5=grades, day6=grades), task="te")
    with pytest.raises(UserError, match="te is named twice"):
        choose(shards_of(tmp_path, grade=grades), task=["grade", "te"])


def test_unknown_is_a_blank_unless_positive_takes_the_column_as_it_is(tmp_path):
    shards = shards_of(tmp_path, kid=["yes", "no", "unknown", "unknown"])
    task = choose(shards)
    assert cells(task, "kid") == ["yes", "no", "", ""]
    assert task.notes == ("Column kid is unknown for 2 embryos: read as blank.",)
    task = choose(shards, positive="yes")
    assert task.targets[0].classes == ("no", "unknown", "yes") and "add --where kid=no,yes" in task.notes[0]
    assert choose(shards, positive="yes", where="kid=no,yes").targets[0].classes == ("no", "yes")


def test_the_test_split_adds_a_grade_to_a_scale_and_nothing_else(tmp_path):
    def with_test(*grades):
        return shards_of(tmp_path, grade=[*"abc" * 4, *grades], split=["train"] * 12 + ["test"] * len(grades))

    assert choose(with_test("d")).targets[0].classes == tuple("dcba")
    for stray in (with_test("arrested"), with_test(*["4ab"] * 20)):
        with pytest.raises(UserError, match="not among the training classes"):
            choose(stray)
        assert str(choose(stray, folds=2, nested=True).targets[0]) == "grade (c < b < a)"
