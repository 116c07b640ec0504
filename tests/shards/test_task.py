from dataclasses import replace

import pytest

from embryo_dist.shards.reading import open_shards
from embryo_dist.shards.task import choose_task, refolded
from tests import packing
from tests.shards.exports import build, clinic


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
    assert choose_task(shards, None, None, None).classes == classes[::-1]
    assert choose_task(shards, "Viability", None, classes[1].upper()).classes == classes


def test_folds_validate_each_patient_once_and_leave_the_test_split(blob_shards):
    task = choose_task(open_shards(blob_shards), None, None, None)
    patients, validated = task.shards.samples["patient"], []
    for fold in (refolded(task, 3, index) for index in range(3)):
        assert not set(patients[fold.rows("train")]) & set(patients[fold.rows("val")])
        assert list(fold.rows("test")) == list(task.rows("test"))
        validated += list(fold.rows("val"))
    assert sorted(validated) == [*task.rows("train"), *task.rows("val")]


def test_folds_keep_identical_images_together(blob_shards):
    task = choose_task(open_shards(blob_shards), None, None, None)
    samples, rows = task.shards.samples, task.rows("train")
    digest = samples["key"].copy()
    digest[rows[-4:]] = digest[rows[:4]].to_numpy()
    task = replace(task, shards=replace(task.shards, samples=samples.assign(digest=digest)))
    for fold in range(2):
        assert refolded(task, 2, fold).shards.samples.groupby("digest")["split"].nunique().max() == 1


def test_a_fold_holds_the_same_patients_for_every_task_and_time(tmp_path):
    options = clinic(tmp_path, range(40), hours=(90, 115))
    table = options["labels"]
    table.write_text(table.read_text().replace(",Good,B,", ",,B,"))
    shards = build(tmp_path / "out", **options)
    tasks = [choose_task(shards, "quality", 115, None), choose_task(shards, "clinic", 90, None)]
    for fold in range(3):
        one, other = (refolded(task, 3, fold) for task in tasks)
        assert one.shards.samples["split"].equals(other.shards.samples["split"])
        assert all(set(task.labels(task.rows("val"))) == {0, 1} for task in (one, other))
