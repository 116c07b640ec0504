import hashlib
import json
import shutil

import cv2
import pytest

from embryo_dist.errors import UserError
from embryo_dist.ingest.extending import ALREADY_STORED
from embryo_dist.tables import read_table, write_table
from tests.ingest.exports import build, encode, noise, reasons, save, well

QUALITY = {"quality": {"column": "grade", "values": {"high": ["A"], "low": ["C"]}}}


def as_format_1(folder):
    """Take out of shards all that format 2 added."""
    write_table(read_table(folder / "samples.csv").drop(columns="phash"), folder / "samples.csv")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["classes"]
    manifest["preprocessing"].pop("camera")
    digest = hashlib.sha256((folder / "samples.csv").read_bytes()).hexdigest()
    save(folder / "manifest.json", json.dumps(manifest | {"format": 1, "samples_sha256": digest}))


def graded(folder, grades):
    for n in range(len(grades)):
        save(folder / f"frames/E{n}.png", well(n))
    rows = "".join(f"E{n},P{n},{grade}\n" for n, grade in enumerate(grades))
    return {"images": folder / "frames", "labels": save(folder / "t.csv", f"embryo,patient,grade\n{rows}")}


def column(shards, name):
    return dict(shards.samples[["embryo", name]].values)


@pytest.mark.parametrize("old_format", [1, 2])
def test_copies_of_old_samples_are_left_out_and_their_patients_follow_them(tmp_path, old_format):
    options = graded(tmp_path, "AC" * 6)
    old = build(tmp_path / "old", **options)
    if old_format == 1:
        as_format_1(tmp_path / "old")
    same = build(tmp_path / "same", **options, extend=tmp_path / "old")
    assert column(same, "split") == column(old, "split")

    for n in range(12):
        save(tmp_path / f"new/copy{n}.jpg", encode(cv2.resize(well(n), (160, 160)), quality=80))
        save(tmp_path / f"new/sibling{n}.png", well(("sibling", n)))
    rows = "".join(f"copy{n},Q{n}\nsibling{n},Q{n}\n" for n in range(12))
    labels = save(tmp_path / "new.csv", f"embryo,patient\n{rows}")
    new = build(tmp_path / "out", images=tmp_path / "new", labels=labels, extend=tmp_path / "old")
    assert reasons(new) == {f"copy{n}": ALREADY_STORED for n in range(12)}
    assert new.rejected().set_index("embryo").at["copy3", "detail"] == "E3"
    split = column(new, "split")
    assert all(split[f"sibling{n}"] == split[f"E{n}"] for n in range(12))


@pytest.mark.parametrize("reused_first", [False, True])
def test_a_reused_name_changes_ids_but_doubles_nobody(tmp_path, reused_first):
    for n in range(6):
        save(tmp_path / f"plain/P{n // 2}/E{n}.png", noise(n))
    save(shutil.copytree(tmp_path / "plain", tmp_path / "reused") / "P9/E1.png", noise("another"))
    first, second = ("reused", "plain") if reused_first else ("plain", "reused")
    options = {"pattern": "{patient}/{embryo}.png", "group_by": "patient"}
    old = build(tmp_path / "old", images=tmp_path / first, **options)
    new = build(tmp_path / "new", images=tmp_path / second, **options, extend=tmp_path / "old")
    assert (len(new.samples), reasons(new)) == (7, {})
    assert column(old, "split").items() <= column(new, "split").items()


def test_a_renamed_embryo_keeps_its_old_id_and_takes_its_new_grade(tmp_path):
    build(tmp_path / "old", **graded(tmp_path, "AA"), classes=QUALITY)
    images = save(tmp_path / "new/renamed.png", well(1)).parent
    labels = save(tmp_path / "new.csv", "embryo,patient,grade\nrenamed,p-1,C\n")
    new = build(tmp_path / "out", images=images, labels=labels, extend=tmp_path / "old")
    assert column(new, "quality") == {"E0": "high", "E1": "low"}


def test_classes_follow_corrected_grades_through_every_extension(tmp_path):
    build(tmp_path / "0", **graded(tmp_path, "AC"), classes=QUALITY)
    build(tmp_path / "1", **graded(tmp_path, "ACA"), extend=tmp_path / "0")
    new = build(tmp_path / "2", **graded(tmp_path, ["C", ""]), extend=tmp_path / "1")
    assert column(new, "quality") == {"E0": "low", "E1": "", "E2": "high"}
    stricter = {"quality": {"column": "grade", "values": {"low": ["A", "C"]}}}
    new = build(tmp_path / "3", **graded(tmp_path, "C"), extend=tmp_path / "2", classes=stricter)
    assert column(new, "quality") == {"E0": "low", "E1": "", "E2": "low"}


def test_a_map_that_replaces_its_column_is_applied_once(tmp_path):
    build(tmp_path / "old", **graded(tmp_path, "AC"), classes=QUALITY | {"grade": QUALITY["quality"]})
    new = build(tmp_path / "new", **graded(tmp_path, "C"), extend=tmp_path / "old")
    assert column(new, "grade") == column(new, "quality") == {"E0": "low", "E1": "low"}


def test_format_1_asks_for_the_classes_when_grades_change(tmp_path):
    build(tmp_path / "old", **graded(tmp_path, "AC" * 4), classes=QUALITY)
    as_format_1(tmp_path / "old")
    build(tmp_path / "same", **graded(tmp_path, "AC" * 4), extend=tmp_path / "old")
    for old in ("old", "same"):
        with pytest.raises(UserError, match=r"quality follows grade.*`classes` again"):
            build(tmp_path / "new", **graded(tmp_path, "C"), extend=tmp_path / old)
    new = build(tmp_path / "new", **graded(tmp_path, "C"), extend=tmp_path / "old", classes=QUALITY)
    assert column(new, "quality")["E0"] == "low"
