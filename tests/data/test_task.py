from dataclasses import replace

import pytest

from embryo_dist.config.training import TaskOptions
from embryo_dist.data.task import choose_task
from embryo_dist.errors import UserError
from embryo_dist.shards.reading import open_shards
from embryo_dist.targets.grades import best_class
from tests import packing
from tests.ingest.exports import build, clinic


def choose(shards, **options):
    return choose_task(shards, TaskOptions(**options))


@pytest.mark.parametrize(
    "classes",
    [
        ("viable", "non-viable"),
        ("good", "poor"),
        ("high", "low"),
        ("1", "0"),
        ("high quality", "low quality"),
        ("implanted", "not implanted"),
        ("euploid", "mosaic"),
        ("gleason3", "benign"),
    ],
)
def test_the_favourable_word_is_the_positive_class(classes, tmp_path):
    shards = open_shards(packing.blobs(tmp_path, (4, 0, 0), size=4, classes=classes))
    assert choose(shards).targets[0].classes == classes[::-1]
    assert choose(shards, task="Viability", positive=classes[1].upper()).targets[0].classes == classes


@pytest.mark.parametrize(
    "best_first",
    [
        "a, b, c",
        "b, c",
        "a+, a, a-, b",
        "a, b, c, d, e",
        "Grade A, grade_B, grade-C",
        "4aa, 5ab, 3bb, 2cc",
        "5AA, 3 AA, 4b-b-",
        "aa, ab, bc",
        "KID+, KID-",
        "kid (+), kid (\N{MINUS SIGN})",
        "kid_pos, kid_neg",
        "KIDp, KIDn",
        "fhb +ve, fhb -ve",
        "hcg-positive, hcg-negative",
        "excellent, good, fair, poor",
        "top quality, non-top quality",
        "poor, very poor",
        "not arrested, arrested",
        "live_birth, no live birth, miscarriage",
        "fertilised, unfertilised",
        "normal, abnormal",
        "tumour, normal",
        "gleason5, gleason4, gleason3, benign",
        "1, -1",
        "t, f",
    ],
)
def test_the_fields_spellings_are_known(best_first):
    names = best_first.split(", ")
    assert best_class(names, "outcome") == best_class(names[::-1], "outcome") == names[0]


@pytest.mark.parametrize(
    ("column", "classes"),
    [
        ("grade", "1, 2, 3"),
        ("grade", "0, 1, 2"),
        ("grade", "i, ii, iii"),
        ("grade", "4ab, 4ba, 3cc"),
        ("grade", "good, superb"),
        ("grade", "bueno, malo"),
        ("pgt", "a, e"),
        ("sex", "f, m"),
        ("outcome", "poor, arrested"),
        ("outcome", "high risk, low risk"),
        ("outcome", "kid+, hcg-"),
        ("outcome", "aneuploidy+, aneuploidy-"),
        ("arrested", "no, yes"),
        ("is_nonviable", "0, 1"),
        ("fragmentation", "high, low"),
    ],
)
def test_an_unclear_order_is_not_guessed(column, classes):
    assert best_class(classes.split(", "), column) is None


def test_the_good_class_is_asked_for(tmp_path):
    shards = open_shards(packing.blobs(tmp_path, (6, 0, 0), size=4, classes=("1", "2", "3")))
    with pytest.raises(UserError, match="give it with --positive, and choose from 1, 2, 3"):
        choose(shards)
    assert choose(shards, positive="1").targets[0].classes == ("2", "3", "1")


def test_folds_validate_each_patient_once_and_leave_the_test_split(blob_shards):
    task = choose(open_shards(blob_shards))
    patients, validated = task.shards.samples["patient"], []
    for fold in (choose(task.shards, folds=3, fold=index) for index in range(3)):
        assert not set(patients[fold.rows("train")]) & set(patients[fold.rows("val")])
        assert list(fold.rows("test")) == list(task.rows("test"))
        validated += list(fold.rows("val"))
    assert sorted(validated) == [*task.rows("train"), *task.rows("val")]


def test_folds_keep_identical_images_together(blob_shards):
    shards = open_shards(blob_shards)
    digest = shards.samples["key"].copy()
    digest[44:48] = digest[:4].to_numpy()
    shards = replace(shards, samples=shards.samples.assign(digest=digest))
    for fold in range(2):
        assert (
            choose(shards, folds=2, fold=fold).shards.samples.groupby("digest")["split"].nunique().max() == 1
        )


def test_a_fold_holds_the_same_patients_for_every_task_and_time(tmp_path):
    options = clinic(tmp_path, range(40), hours=(90, 115))
    table = options["labels"]
    table.write_text(table.read_text().replace(",Good,B,", ",,B,"))
    shards = build(tmp_path / "out", **options)
    tasks = [
        {"task": "quality", "hpi": 115},
        {"task": "clinic", "hpi": 90, "positive": shards.manifest.labels["clinic"][0]},
    ]
    for fold in range(3):
        one, other = (choose(shards, **task, folds=3, fold=fold) for task in tasks)
        assert one.shards.samples["split"].equals(other.shards.samples["split"])
        for task in (one, other):
            assert set(task.targets[0].labels(task.samples(task.rows("val")))) == {0, 1}
