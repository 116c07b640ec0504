import shutil
import signal
import subprocess
import sys
import tarfile

import cv2
import numpy as np
import pytest

from embryo_dist.config.shards import SourceOptions, VerifyConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Rejection
from embryo_dist.ingest.samples import read_samples
from embryo_dist.shards.verify import verify_shards
from embryo_dist.tables import read_table
from tests.ingest.exports import (
    PATTERN,
    build,
    clinic,
    contents,
    edit,
    encode,
    noise,
    pixels_of,
    reasons,
    save,
    stack,
    stacks,
    well,
)


def splits(shards, by="embryo"):
    return dict(zip(shards.samples[by], shards.samples["split"], strict=True))


def test_stock_webdataset_reads_the_right_pixels_and_no_identifier(tmp_path, capsys):
    import webdataset

    shards = build(tmp_path / "out", **clinic(tmp_path, hours=(90, 115)))
    rows = shards.samples.set_index("key")
    tars = sorted((tmp_path / "out").glob("*.tar"))
    read = list(webdataset.WebDataset(list(map(str, tars)), shardshuffle=False).decode())
    assert len(read) == len(rows) == 48
    for sample in read:
        row = rows.loc[sample["__key__"]]
        np.testing.assert_array_equal(sample["npy"], stack(row["embryo"], int(row["hpi"])))
    with tarfile.open(tars[0]) as tar:
        assert {(m.uname, m.gname, m.uid, m.mtime, m.name[:-4].isdigit()) for m in tar} == {
            ("", "", 0, 0, True)
        }
    assert list(shards.manifest.labels) == ["clinic", "date", "quality"]
    assert shards.samples.groupby("patient")["split"].nunique().max() == 1
    assert verify_shards(VerifyConfig(shards=tmp_path / "out")).fingerprint == shards.fingerprint
    assert "E1" not in capsys.readouterr().out


def test_bytes_depend_on_neither_workers_nor_place(tmp_path):
    build(tmp_path / "one", **clinic(tmp_path / "a"), workers=1)
    build(tmp_path / "two", **clinic(tmp_path / "b", range(23, -1, -1)), workers=5)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_all_that_is_left_out_is_listed_with_its_labels(tmp_path):
    options = clinic(tmp_path)
    frames = options["images"]
    (frames / "E1_115_15.png").unlink()
    save(frames / "E2_115_0.png", (frames / "E2_115_0.png").read_bytes()[:500])
    save(frames / "E3_115_0.png", noise(shape=(40, 40)))
    for plane in (-15, 0, 15):
        (frames / f"E4_115_{plane}.png").rename(frames / f"E4_113.9_{plane}.png")
    save(frames / "copy" / "E5_115_0.png", noise())
    save(frames / "overview.png", noise())
    edit(options["labels"], "E16,", "E16x,")
    shards = build(tmp_path / "out", **options)
    assert reasons(shards) == {
        "E1": "missing focal plane 15",
        "E2": "unreadable image",
        "E3": "focal planes of different sizes",
        "E4": "no frame near the time",
        "E5": "several images for one frame",
        "E16": "images with no row in the label table",
        "E16x": "label with no images",
    }
    rejected = shards.rejected().set_index("embryo")
    assert rejected.loc["E3", ["hpi", "quality"]].tolist() == ["115.0", "poor"]
    assert rejected.loc["E16x", "detail"] == "nearest match: E16"
    assert (tmp_path / "out/unmatched.txt").read_text() == "overview.png\n"
    assert len(shards.samples) == 24 - 6


def test_prediction_reads_what_the_build_stored(tmp_path):
    options = clinic(tmp_path, range(6))
    (options["images"] / "E1_115_0.png").unlink()
    shards = build(tmp_path / "out", **options, size=20)
    stacks(options["images"], ["unlisted"])
    source = SourceOptions(images=options["images"], pattern=PATTERN, labels=options["labels"])
    read = {result.embryo: result for result in read_samples(source, shards.manifest.preprocessing)}
    assert isinstance(read["E1"], Rejection)
    assert (read["E1"].patient, read["E4"].patient, read["unlisted"].patient) == ("P0", "P2", "")
    for embryo in shards.samples["embryo"]:
        np.testing.assert_array_equal(read[embryo].pixels, pixels_of(shards, embryo))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pattern": "{embryo}-{focal}.jpg"}, r"matches no image.*frames/E0_115_-15\.png"),
        ({"pattern": "{embryo}_{hip}_{focal}.png"}, "did you mean hpi"),
        ({"pattern": "E{embryo}_{hpi}_{focal}.png"}, "No embryo .* has images.*nearest to E0 is 0"),
        ({"pattern": "{embryo}_{run}_{focal}.png"}, "have no times: give --times"),
        ({"hpi": (90,)}, "Every embryo was left out.*nearest is at 115 hpi"),
        ({"planes": (0, 30)}, "choose --planes from -15, 0, 15"),
        ({"labels": None}, "--group-by embryo"),
        ({"images": "/nowhere"}, "does not exist"),
        ({"test_where": "clinic=C"}, "holds out no embryo: clinic has a, b"),
        ({"test_where": "clinc=A"}, "did you mean clinic"),
        ({"labels": "/nowhere.csv"}, "nowhere.csv does not exist: name a CSV"),
        ({"labels": "/"}, "is a folder: name a CSV"),
        ({"crop": "detect", "detector": "/nowhere"}, "no detector at /nowhere"),
        ({"every": 2}, "first and last hour"),
    ],
)
def test_a_mistake_gets_one_sentence(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path / "out", **clinic(tmp_path, range(4)) | change)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("embryo,patient,split\nE0,P1,train\nE1,p01,test\n", "Patient p01 is in both train and test"),
        ("embryo,patient\nE0,P1\nE1,NA\n", "Embryo E1 has no patient"),
    ],
)
def test_a_table_that_could_leak_is_refused_before_any_work(tmp_path, table, message):
    options = clinic(tmp_path, range(2))
    save(options["labels"], table)
    with pytest.raises(UserError, match=message):
        build(tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/*"))


def test_a_folder_keeps_one_build(tmp_path, capsys):
    options = clinic(tmp_path, range(6))
    first = build(tmp_path / "out", **options)
    assert build(tmp_path / "out", **options).fingerprint == first.fingerprint
    assert "already done" in capsys.readouterr().out
    with pytest.raises(UserError, match="other options"):
        build(tmp_path / "out", **options, size=16)
    edit(options["labels"], "E1,P0,Good", "E1,P0,Poor")
    with pytest.raises(UserError, match="other options, images or labels"):
        build(tmp_path / "out", **options)
    with pytest.raises(UserError, match="`shards build` did not make it"):
        build(save(tmp_path / "mine/notes.txt", "mine").parent, **options)
    with pytest.raises(UserError, match="frames, and writes nothing there"):
        build(options["images"] / "out", **options)
    (tmp_path / "out/.build").unlink()  # As in a copy, made without hidden files.
    with pytest.raises(UserError, match="other options, images or labels"):
        build(tmp_path / "out", **options)


KILLED = """
import os, signal, sys
from embryo_dist import BuildConfig, build_shards
from embryo_dist.ingest.crop import cropping
from embryo_dist.ingest import staging

staging.MOMENTS_A_COMMIT, read = 4, cropping.read_frame
def read_or_die(frame, colour):
    if frame.embryo == "E8":
        assert "torch" not in sys.modules
        os.kill(os.getpid(), signal.SIGKILL)
    return read(frame, colour)
cropping.read_frame = read_or_die
build_shards(BuildConfig(images="frames", labels="labels.csv", pattern=sys.argv[1], hpi=115,
                         crop="none", size=32, workers=1, out="out"))
"""


def test_a_killed_build_carries_on_to_the_same_bytes(tmp_path, capsys, monkeypatch):
    from embryo_dist.ingest.crop import cropping

    options = clinic(tmp_path)
    build(tmp_path / "straight", **options)
    killed = subprocess.run([sys.executable, save(tmp_path / "script.py", KILLED), PATTERN], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    decoded, read = [], cropping.read_frame
    monkeypatch.setattr(cropping, "read_frame", lambda *frame: decoded.append(frame) or read(*frame))
    build(tmp_path / "out", **options)
    assert "resuming from" in capsys.readouterr().out
    assert 0 < len(decoded) < 24 * 3
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")
    assert sorted(file.name for file in tmp_path.glob("out/.*")) == [".build", ".lock"]


def test_identical_images_share_a_split_and_conflicts_are_listed(tmp_path):
    options = clinic(tmp_path)
    for n in range(0, 12, 2):
        shutil.copy(options["images"] / f"E{n}_115_0.png", options["images"] / f"E{n + 13}_115_0.png")
    for seed in range(4):
        split = splits(build(tmp_path / f"out{seed}", **options, seed=seed))
        assert all(split[f"E{n}"] == split[f"E{n + 13}"] for n in range(0, 12, 2))
    listed = read_table(tmp_path / "out0/duplicates.csv").set_index("embryo")["conflicting"]
    assert len(listed) == 12
    assert "quality" in listed["E0"]
    assert "quality" not in listed["E4"]
    save(options["labels"], "embryo,patient,split\nE0,P0,train\nE13,P6,test\n")
    with pytest.raises(UserError, match="P0 and P6 have copies of one image"):
        build(tmp_path / "given", **options)


def test_copies_share_a_split_though_they_were_resized_and_compressed(tmp_path):
    for n in range(12):
        save(tmp_path / f"frames/E{n}.png", well(n))
        save(tmp_path / f"frames/copy{n}.jpg", encode(cv2.resize(well(n), (150, 150)), quality=70))
    for seed in range(3):
        split = splits(build(tmp_path / f"out{seed}", images=tmp_path / "frames", seed=seed))
        assert all(split[f"E{n}"] == split[f"copy{n}"] for n in range(12))
        assert set(split.values()) == {"train", "val", "test"}
    assert len(read_table(tmp_path / "out0/duplicates.csv")) == 24


def test_a_patient_is_one_however_she_is_punctuated(tmp_path):
    options = clinic(tmp_path)
    rows = "".join(f"E{n},P{'-' * (n % 2)}{n // 2:03}\n" for n in range(24))
    save(options["labels"], f"embryo,patient\n{rows}")
    assert build(tmp_path / "out", **options).samples["patient"].value_counts().tolist() == [2] * 12
    save(options["labels"], "embryo,patient,split\nE0,12-345,train\nE1,12345,test\n")
    with pytest.raises(UserError, match="12-345 and 12345 may be one patient"):
        build(tmp_path / "given", **options)


def test_an_embryo_whose_label_changes_is_one_embryo(tmp_path):
    for n in range(8):
        for hour, stage in ((80, "t8"), (90, "tM"), (115, "tB")):
            save(tmp_path / f"frames/{stage}/E{n}_{hour}.png", noise(n, hour))
    classes = {"late": {"column": "label", "values": {"yes": "tB", "no": "*"}}}
    options = {"images": tmp_path / "frames", "pattern": "{label}/{embryo}_{hpi}.png"}
    first = build(tmp_path / "first", **options, classes=classes)
    more = save(tmp_path / "more/tB/E9_115.png", noise(9)).parents[1]
    second = build(tmp_path / "second", **options | {"images": more}, extend=tmp_path / "first")
    for samples, embryos in ((first.samples, 8), (second.samples, 9)):
        assert samples.groupby("embryo")["split"].nunique().tolist() == [1] * embryos
        labels = set(samples[["hpi", "label", "late"]].itertuples(index=False))
        assert labels == {(90, "tm", "no"), (115, "tb", "yes")}


@pytest.mark.parametrize("hours", [(115, 115), (115.1, 115.3)])
def test_one_name_under_two_labels_at_one_time_is_two_ids_in_one_split(tmp_path, hours):
    for n in range(10):
        for label, hour in zip(("good", "poor"), hours, strict=True):
            save(tmp_path / f"frames/{label}/{n}_{hour}.png", noise(n, label))
    options = {"images": tmp_path / "frames", "pattern": "{label}/{embryo}_{hpi}.png", "hpi": 115}
    split = splits(build(tmp_path / "out", **options))
    assert all(split[f"good_{n}"] == split[f"poor_{n}"] for n in range(10))


def test_extending_moves_nobody_and_loses_nothing(tmp_path):
    options = clinic(tmp_path / "old", range(0, 24, 2))
    (options["images"] / "E2_115_0.png").unlink()
    old = build(tmp_path / "first", **options)
    more = clinic(tmp_path / "new", range(1, 40, 2))
    edit(more["labels"], ",P", ",p0")
    new = build(tmp_path / "second", **more, extend=tmp_path / "first", size=None, crop=None, seed=5)
    assert len(new.samples) == 11 + 20
    assert splits(old, "patient").items() <= splits(new, "patient").items()
    assert all(splits(new)[f"E{n + 1}"] == splits(old)[f"E{n}"] for n in range(4, 24, 2))
    assert reasons(new) == {"E2": "missing focal plane 0"}
    assert new.rejected()["quality"].tolist() == ["good"]
    assert new.samples.set_index("embryo").loc["E6", "quality"] == "poor"
    for embryo in new.samples["embryo"]:
        np.testing.assert_array_equal(pixels_of(new, embryo), stack(embryo))

    whole = build(tmp_path / "third", **clinic(tmp_path / "all", range(44)), extend=tmp_path / "second")
    assert (len(whole.samples), reasons(whole)) == (44, {})
    assert splits(new).items() <= splits(whole).items()
    with pytest.raises(UserError, match="another --size"):
        build(tmp_path / "bad", **more, extend=tmp_path / "first", size=16)
    save(more["images"] / "E1_115_0.png", noise("another embryo"))
    with pytest.raises(UserError, match="already have an embryo E1, with other images"):
        build(tmp_path / "bad", **more, extend=tmp_path / "second")


def test_a_range_of_hours_extends_labelled_shards_without_a_table(tmp_path):
    options = clinic(tmp_path, range(12), hours=(24, 26, 28, 115))
    (options["images"] / "E3_115_0.png").unlink()
    old = build(tmp_path / "old", **options | {"hpi": (115,)})
    new = build(
        tmp_path / "new", images=options["images"], pattern=PATTERN, hpi=(24, 28), every=1,
        extend=tmp_path / "old", group_by="patient",
    )  # fmt: skip
    assert sorted(set(new.samples["hpi"])) == [24, 26, 28, 115]
    assert reasons(new)["E3"] == "no patient is known"
    assert set(new.rejected()["hpi"]) == {"25.0", "27.0", ""}  # No frame stands in for its neighbour.
    assert splits(new) == splits(old)


def test_a_clinic_is_held_out_also_from_later_builds(tmp_path):
    build(tmp_path / "old", **clinic(tmp_path / "a"), test_where="Clinic=B")
    samples = build(
        tmp_path / "new", **clinic(tmp_path / "b", range(24, 40)), extend=tmp_path / "old"
    ).samples
    assert ((samples["split"] == "test") == (samples["clinic"] == "b")).all()
    assert set(samples["split"]) == {"train", "val", "test"}


def test_a_patient_on_both_sides_of_the_date_is_never_trained_on(tmp_path):
    options = clinic(tmp_path)
    edit(options["labels"], "E1,P0,Good,B,2023-01-01", "E1,P0,Good,B,2023-02-01")
    shards = build(tmp_path / "out", **options, test_after="2023-01-10")
    assert {name for name, split in splits(shards).items() if split == "test"} == {
        "E1",
        "E20",
        "E21",
        "E22",
        "E23",
    }
    assert reasons(shards) == {"E0": "patient is on both sides of the hold-out"}

    later = clinic(tmp_path / "later", [40, 42])
    edit(later["labels"], "E40,P20", "E40,P3")
    extended = build(tmp_path / "next", **later, extend=tmp_path / "out")
    assert splits(extended) == splits(shards) | {"E42": "test"}
    assert set(reasons(extended)) == {"E0", "E40"}


@pytest.mark.parametrize(
    "table", [None, "embryo,patient\nE0,7\nE1,\nE2,\n", "embryo,patient\nE0,A\nE1,\nE2,\n"]
)
def test_a_patient_is_one_however_folders_and_table_spell_her(tmp_path, table):
    for folder, embryo in (("007", "E0"), ("007", "E1"), ("7", "E2")):
        stacks(tmp_path / "frames" / folder, [embryo])
    shards = build(
        tmp_path / "out", images=tmp_path / "frames", pattern="{patient}/" + PATTERN, hpi=115,
        labels=table and save(tmp_path / "t.csv", table),
    )  # fmt: skip
    assert (len(shards.samples), shards.samples["patient"].nunique()) == (3, 1)


def test_a_new_table_withdraws_a_label_and_leaves_other_columns(tmp_path):
    options = clinic(tmp_path, range(3))
    build(tmp_path / "old", **options)
    save(options["labels"], "embryo,patient,quality\nE0,P0,Good\nE1,,\n")
    new = build(tmp_path / "new", **options, extend=tmp_path / "old").samples.sort_values("embryo")
    assert new[["patient", "quality", "clinic"]].values.tolist() == [
        ["P0", "good", "b"],
        ["P0", "", "b"],
        ["P1", "good", "a"],
    ]


def test_a_split_by_embryo_is_still_declared_after_an_extension(tmp_path):
    build(tmp_path / "old", **clinic(tmp_path / "a", [0, 2]), group_by="embryo")
    for numbers, grouping in (([4], "embryo"), ([0, 2, 4], "patient")):
        new = build(
            tmp_path / f"new-{grouping}", **clinic(tmp_path / grouping, numbers), extend=tmp_path / "old"
        )
        assert new.manifest.group_by == grouping


def test_an_extension_by_embryo_keeps_the_old_patients(tmp_path):
    build(tmp_path / "old", **clinic(tmp_path / "a", [0, 1]))
    new = build(
        tmp_path / "new", **clinic(tmp_path / "b", [1, 2]), extend=tmp_path / "old", group_by="embryo"
    )
    assert dict(new.samples[["embryo", "patient"]].values) == {"E0": "P0", "E1": "P0", "E2": "E2"}
