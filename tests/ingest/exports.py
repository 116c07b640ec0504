"""Small synthetic exports, in the layouts that clinics have."""

import io
import shutil
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import embryo_dist
from embryo_dist.config.shards import BuildConfig
from embryo_dist.ingest.build import build_shards

PLANES = (-15, 0, 15)
PATTERN = "{embryo}_{hpi}_{focal}.png"
FERTILISED = 43578.4


def noise(*name, shape=(32, 32)):
    """The same pixels for the same name."""
    return np.random.default_rng(zlib.crc32(repr(name).encode())).integers(0, 256, shape, np.uint8)


def well(name):
    """The same strong rim in every frame, around faint cells of its own."""
    frame = cv2.circle(np.full((200, 200), 20, np.uint8), (100, 100), 95, 180, -1)
    frame[60:140, 60:140] -= cv2.resize(noise(name, shape=(16, 16)) // 4, (80, 80))
    return frame


def encode(pixels, kind="JPEG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def stacks(folder, embryos, hours=(115,)):
    for embryo in embryos:
        for hour in hours:
            for plane in PLANES:
                save(folder / f"{embryo}_{hour}_{plane}.png", noise(embryo, hour, plane))
    return folder


def stack(embryo, hour=115):
    return np.dstack([noise(embryo, hour, plane) for plane in PLANES])


def clinic(folder, numbers=range(24), hours=(115,)):
    """Options for an export with two embryos a patient, two clinics and one day for each patient."""
    rows = [
        f"E{n},P{n // 2},{'Good' if n % 3 else 'Poor'},{'AB'[n // 2 % 4 == 0]},2023-01-{n // 2 + 1:02}"
        for n in numbers
    ]
    return {
        "images": stacks(folder / "frames", [f"E{n}" for n in numbers], hours),
        "labels": save(folder / "labels.csv", "\n".join(["embryo,patient,quality,clinic,date", *rows, ""])),
        "pattern": PATTERN,
        "hpi": hours,
    }


def database(path, rows, column="Image"):
    """`rows` are (well, run, focal, hpi, JPEG)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as slide, slide:
        slide.execute("CREATE TABLE GENERAL (Type, Par, Val)")
        slide.execute("INSERT INTO GENERAL VALUES ('Timing', 'Fertilization', ?)", [str(FERTILISED)])
        slide.execute(f"CREATE TABLE IMAGES (Well, Run, Focal, Time, {column})")
        for well, run, focal, hpi, image in rows:
            day = FERTILISED + hpi / 24 + focal / 15 / 86400  # A second passes between planes.
            slide.execute("INSERT INTO IMAGES VALUES (?, ?, ?, ?, ?)", (well, run, focal, day, image))
    return path


def build(out, **options):
    """Whole images at their own size, so that stored pixels equal the files'."""
    grouping = {} if "labels" in options else {"group_by": "embryo"}
    return build_shards(BuildConfig(out=out, **{"crop": "none", "size": 32} | grouping | options))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def copy_of_package(folder):
    """The source, for a test to change as a developer would."""
    skipped = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(embryo_dist.__file__).parent, folder / "embryo_dist", ignore=skipped)


def build_with(package, **options):
    """What `shards build` of that copy prints."""
    options = {"crop": "none", "size": 32} | options
    command = [sys.executable, "-m", "embryo_dist", "shards", "build"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    return done.stdout + done.stderr


def pixels_of(shards, embryo, hpi=None):
    rows = shards.samples["embryo"] == embryo
    (pixels,) = shards.read(np.flatnonzero(rows if hpi is None else rows & (shards.samples["hpi"] == hpi)))
    return pixels


def reasons(shards):
    return dict(shards.rejected()[["embryo", "reason"]].itertuples(index=False))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}
