import pytest

from embryo_dist.shards.reading import open_shards
from embryo_dist.shards.task import choose_task, refolded
from tests import packing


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
