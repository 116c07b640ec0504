import io
import json
import pickle
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from embryo_dist.config.schema import read_yaml
from embryo_dist.config.shards import BuildConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest.sources.pattern import Pattern
from tests.ingest.exports import PLANES, build, database, encode, noise, pixels_of, reasons, save, stack

RECIPES = Path(__file__).parents[2] / "shards"
ALL_PLANES = range(-45, 46, 15)
HOURS = {1: 89.6, 2: 90.1, 3: 114.8, 4: 115.3}


def recipe(name):
    return read_yaml(RECIPES / f"{name}.yaml")


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.name)
def test_every_recipe_loads(path):
    config = BuildConfig(**read_yaml(path) | {"images": "frames", "out": "shards"})
    assert config != BuildConfig(images="frames", out="shards")
    assert not config.pattern or Pattern(config.pattern).match("no/such.file") in (
        None,
        {"label": "no", "embryo": "such"},
    )


@pytest.mark.parametrize(
    ("pattern", "path", "fields"),
    [
        ("{embryo}_{focal}_{*}.jpg", "/my_data/S1_4_-15_3AA.JPG", {"embryo": "S1_4", "focal": "-15"}),
        ("{embryo}_{*}.jpg", "/a/123_0_3AA.jpg", {"embryo": "123"}),
        ("*/{embryo}_*.jpg", "/a/123_0_3AA.jpg", {"embryo": "123"}),
        ("{embryo}-{focal}.jpg", "/a/e-1--15.jpg", {"embryo": "e-1", "focal": "-15"}),
        ("{label}/{embryo}.{*}", "/a/good/D2019.04.23.png", {"label": "good", "embryo": "D2019.04.23"}),
        ("{embryo}/{embryo}_{hpi}h.png", "/a/e1/e1_90,5h.png", {"embryo": "e1", "hpi": "90,5"}),
        ("{embryo}/{embryo}_{hpi}h.png", "/a/e1/e2_90h.png", None),
        ("{embryo} (1).png", "/a/e (1).png", {"embryo": "e"}),
        ("F{focal}/{embryo}.png", "/a/OFF15/e.png", None),
    ],
)
def test_patterns(pattern, path, fields):
    assert Pattern(pattern).match(path) == fields


def three_layouts(folder, jpeg, wells, **options):
    """The same JPEGs as a folder export, a database and the Nantes layout, each built with its recipe."""
    frames = [(well, run, focal) for well in wells for run in HOURS for focal in ALL_PLANES]
    for well, run, focal in frames:
        save(folder / f"export/S1/WELL{well:02}/F{focal}/{run:03}.jpg", jpeg(well, run, focal))
        plane = f"embryo_dataset_F{focal}" if focal else "embryo_dataset"
        save(folder / f"nantes/{plane}/AB{well}-1/D2013_WELL1_RUN{run}.jpeg", jpeg(well, run, focal))
    save(folder / f"nantes/embryo_dataset/AB{wells[0]}-1/F0/D2013_WELL1_RUN2.jpeg", encode(noise("nested")))
    times = "".join(f"{run},{hpi}\n" for run, hpi in (HOURS | {5: 120}).items())
    for well in wells:
        save(
            folder / f"nantes/embryo_dataset_time_elapsed/AB{well}-1_timeElapsed.csv",
            f"frame_index,time\n{times}",
        )
    rows = [(well, run, focal, HOURS[run], jpeg(well, run, focal)[:-2]) for well, run, focal in frames]
    sheet = "Slide ID;Well;Patient ID;{}\n" + "".join(f"S1;{well:02};{well};{{}}\n" for well in wells)
    sources = {
        "folder-export": {
            "images": folder / "export",
            "times": save(folder / "times.csv", f"Run,HPI\n{times}"),
            "labels": save(folder / "a.csv", sheet.format("Grade", *["4AB"] * len(wells))),
        },
        "embryoscope": {
            "images": database(folder / "slides/S1.pdb", rows).parent,
            "labels": save(folder / "b.csv", sheet.format("ASEBIR", *["B"] * len(wells))),
        },
        "nantes": {
            "images": folder / "nantes",
            "labels": save(
                folder / "c.csv", "video_name,TE,ICM\n" + "".join(f"AB{w}-1,NA,A\n" for w in wells)
            ),
        },
    }
    built = [
        build(folder / f"out-{name}", **recipe(name) | source | options) for name, source in sources.items()
    ]
    assert [shards.manifest.labels["quality"] for shards in built] == [("good",), ("high",), ("good",)]
    return [
        {(well, hpi): pixels_of(shards, name.format(well), hpi) for well in wells for hpi in (90, 115)}
        for shards, name in zip(built, ("S1_{}", "S1_{}", "AB{}-1"), strict=True)
    ]


def test_each_layout_gives_the_frames_nearest_each_time(tmp_path):
    def jpeg(*name):
        return encode(noise(*name))

    for built in three_layouts(tmp_path, jpeg, [1, 2]):
        for (well, hpi), pixels in built.items():
            run = {90: 2, 115: 3}[hpi]
            planes = [Image.open(io.BytesIO(jpeg(well, run, plane))) for plane in PLANES]
            np.testing.assert_array_equal(pixels, np.dstack(planes))


def test_real_frames_give_identical_crops_in_each_layout(tmp_path, real_data):
    frames = real_data / "stork/frames"
    names = sorted({path.name.split("_")[0] for path in frames.iterdir()})

    def jpeg(well, run, focal):
        return next(frames.glob(f"{names[well - 1]}_{focal}_*")).read_bytes()

    first, *others = three_layouts(tmp_path, jpeg, list(range(1, 15)), crop="detect", size=224)
    for other in others:
        assert all(np.array_equal(first[key], other[key]) for key in first)


def test_real_frames_without_end_markers_build(tmp_path, real_data, capsys):
    pattern = "{embryo}_{run}_{hpi}_{*}_{focal}.jpg"
    shards = build(tmp_path, images=real_data / "stork_v", pattern=pattern, hpi=(96, 113), crop="detect")
    assert sorted(map(float, shards.samples["frame_hpi"])) == pytest.approx([96.1, 113], abs=0.11)
    assert "one focal plane" in capsys.readouterr().out


def test_real_nantes_frames_build_from_an_interval(tmp_path, real_data):
    options = {"start": 0, "interval": 15, "hpi": (20, 40), "tolerance": 2, "crop": "detect"}
    shards = build(tmp_path, images=real_data / "nantes", group_by="patient", **options)
    assert shards.samples[["embryo", "patient"]].values.tolist() == [["AA83-7", "AA83"]] * 2


def test_the_defects_of_the_nantes_set_are_rejections(tmp_path):
    for video, runs in {"A-1": (1, 2), "A-2": (1, 2), "short-1": (1,), "untimed-1": (1, 2)}.items():
        for run in runs:
            data = encode(noise(video, run))
            save(
                tmp_path / f"n/embryo_dataset/{video}/W_RUN{run}.jpeg",
                data[:-200] if video == "A-2" else data,
            )
        if video != "untimed-1":
            save(
                tmp_path / f"n/embryo_dataset_time_elapsed/{video}_timeElapsed.csv",
                "frame_index,time\n1,50\n2,115\n",
            )
    shards = build(tmp_path / "out", images=tmp_path / "n", hpi=115)
    assert reasons(shards) == {
        "A-2": "unreadable image",
        "short-1": "no frame near the time",
        "untimed-1": "no times",
    }


def test_a_nantes_couple_is_all_before_the_first_dash(tmp_path):
    for video in ("AB1-1-3", "AB1-2-6", "AB1-4", "AB2-1-3"):
        save(tmp_path / f"n/embryo_dataset/{video}/W_RUN1.jpeg", encode(noise(video)))
    shards = build(
        tmp_path / "out", images=tmp_path / "n", start=115, interval=15, hpi=115, group_by="patient"
    )
    assert sorted(shards.samples["patient"]) == ["AB1", "AB1", "AB1", "AB2"]


def test_a_missing_plane_is_not_taken_from_the_next_run(tmp_path):
    rows = [
        (well, run, focal, 115 + run / 20, encode(noise(well, run, focal)))
        for well in (1, 2)
        for run in (1, 2)
        for focal in PLANES
        if (well, run, focal) != (2, 1, 15)
    ]
    before = database(tmp_path / "slides/S #1.pdb", rows, column="image_data").read_bytes()
    save(tmp_path / "slides/S2.pdb", before[:100] + b"not a database")
    shards = build(tmp_path / "out", images=tmp_path / "slides", hpi=115)
    assert reasons(shards) == {"S #1_2": "missing focal plane 15", "S2": "unreadable image"}
    assert sorted(path.name for path in (tmp_path / "slides").iterdir()) == ["S #1.pdb", "S2.pdb"]
    assert (tmp_path / "slides/S #1.pdb").read_bytes() == before


def test_a_video_gives_the_frame_of_the_hour_without_its_captions(tmp_path, capfd):
    (tmp_path / "videos").mkdir()
    for name in ("early", "late"):
        video = cv2.VideoWriter(
            str(tmp_path / f"videos/{name}.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (128, 128)
        )
        for number in range(20):
            frame = np.full((128, 128, 3), 10 * number, np.uint8)
            frame[120:, :32] = frame[120:, 96:] = 255
            video.write(frame)
        video.release()
    save(tmp_path / "videos/broken.avi", b"RIFF")
    times = save(tmp_path / "starts.csv", "embryo,start\nlate,114\n")
    options = recipe("videos") | {"start": 112, "hpi": 115, "times": times, "size": 128}
    shards = build(tmp_path / "out", images=tmp_path / "videos", **options)
    assert np.abs(pixels_of(shards, "early") - 120.0).max() <= 3
    assert np.abs(pixels_of(shards, "late") - 40.0).max() <= 3
    assert reasons(shards) == {"broken": "unreadable image"}
    assert capfd.readouterr().err == ""


def test_tiff_pages_are_planes_or_moments(tmp_path):
    def write(path, hours, planes):
        path.parent.mkdir(exist_ok=True)
        pages = np.stack([noise("E1", hour, plane) for hour in hours for plane in planes])
        tifffile.imwrite(path, pages, photometric="minisblack")
        return path.parent

    write(tmp_path / "a/E1_90h.tif", [90], ALL_PLANES)
    cases = [
        recipe("tiff-stacks") | {"images": write(tmp_path / "a/E1_115h.tif", [115], ALL_PLANES), "hpi": 115},
        {"images": write(tmp_path / "b/E1.tif", [115], ALL_PLANES)},
        {"images": write(tmp_path / "c/E1.tif", range(110, 120), PLANES), "page_planes": PLANES}
        | {"start": 110, "interval": 60, "hpi": 115},
    ]
    for number, options in enumerate(cases):
        np.testing.assert_array_equal(pixels_of(build(tmp_path / f"{number}", **options), "E1"), stack("E1"))
    with pytest.raises(UserError, match="30 pages: give their times"):
        build(tmp_path / "out", images=tmp_path / "c")


def test_a_folder_a_class_keeps_colour_and_repeated_names(tmp_path):
    for label in ("Good", "Poor"):
        save(tmp_path / f"photos/{label}/1.png", noise(label, shape=(32, 32, 3)))
    save(tmp_path / "photos/Good/._1.png", b"resource fork")
    (tmp_path / "photos/Good/loop").symlink_to(tmp_path / "photos")
    shards = build(tmp_path / "out", images=tmp_path / "photos", **recipe("image-folder"))
    assert shards.manifest.preprocessing.colour
    assert (shards.manifest.labels, reasons(shards)) == ({"label": ("good", "poor")}, {})
    np.testing.assert_array_equal(pixels_of(shards, "Poor_1"), noise("Poor", shape=(32, 32, 3)))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_peoples_tars_are_read_and_never_unpickled(tmp_path):
    def array(values):
        np.save(file := io.BytesIO(), values)
        return file.getvalue()

    long = "k" * 120
    members = {
        "a.png": encode(noise("a"), "PNG"),
        "a.cls": b"1",
        "a.pyd": pickle.dumps(Marker(tmp_path / "ran")),
        f"{long}.json": json.dumps({"label": "Poor", "embryo": "b"}).encode(),
        f"{long}.npy": array(noise("b")),
        "c.npy": array(np.array([Marker(tmp_path / "ran")])),
    }
    (tmp_path / "tars").mkdir()
    with tarfile.open(tmp_path / "tars/0.tar", "w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
        end = tar.offset
    save(tmp_path / "tars/cut.tar", (tmp_path / "tars/0.tar").read_bytes()[:end])
    shards = build(tmp_path / "out", images=tmp_path / "tars", **recipe("webdataset"))
    assert dict(shards.samples[["embryo", "label"]].values) == {"a": "1", "b": "poor"}
    np.testing.assert_array_equal(pixels_of(shards, "b")[..., 0], noise("b"))
    assert reasons(shards) == {"c": "unreadable image", "cut": "unreadable image"}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("run,hpi\n1,115\n1,90\n", "Row 3 .* a second time"),
        ("run,time\n1,414000\n", "give hours after insemination"),
        ("run,time\n1,10:15\n", "'10:15' for hpi: write a plain number"),
        ("run;hpi\n1,200;115\n", "Row 2 .* the run 1,200: write it in digits alone"),
        ("hpi\n115\n", "add a column `run`"),
    ],
)
def test_an_unclear_time_table_is_refused(tmp_path, table, message):
    images = save(tmp_path / "frames/E1/1.png", noise()).parents[1]
    with pytest.raises(UserError, match=message):
        build(
            tmp_path / "out",
            images=images,
            pattern="{embryo}/{run}.png",
            times=save(tmp_path / "t.csv", table),
        )
