"""`shards build` on each kind of synthetic export, and `shards verify`.

A build's floor is what any tool must do, on all cores: list the export, decode the frames that are needed,
resize them and write the pixels to disk. It finds no embryo, splits no patients and hashes nothing.
"""

import hashlib
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import tifffile

from benchmarks.wide.timing import Row, seconds, timed
from embryo_dist.synthetic import anatomy, microscope
from embryo_dist.threads import cores
from tests.ingest.exports import database

HOURS, PLANES, ALL_PLANES, SIDE = (90, 115), (-15, 0, 15), range(-45, 46, 15), 500
FLOOR = "listing, decoding, resizing and writing"


def rows(folder):
    stacks = photograph(8)
    for job, export, verify in (
        ("30 embryos, JPEG frames", partial(frames, embryos=30), True),
        ("3,014 embryos, JPEG frames", partial(frames, embryos=3014), True),
        ("60 whole time-lapses, 201,600 JPEG frames", partial(time_lapses, embryos=60), False),
        ("120 embryos, EmbryoScope databases", partial(databases, slides=10), False),
        ("120 embryos, MPEG-4 videos", partial(videos, embryos=120), False),
        ("120 embryos, 16-bit TIFF stacks", partial(tiffs, embryos=120), False),
        ("2,048 tiles of 8 whole slides", partial(slides, count=8), False),
    ):
        (images := folder / "job/images").mkdir(parents=True)
        options, reads = export(images, stacks)
        out = folder / "job/shards"
        built = timed("shards", "build", "--images", images, "--out", out, *options)
        yield Row(f"shards build: {job}", *built, FLOOR, seconds(floor, images, reads))
        if verify:
            verified = timed("shards", "verify", out)
            yield Row(f"shards verify: {job}", *verified, "SHA-256 of the tars", seconds(hash_tars, out))
        shutil.rmtree(folder / "job")


def floor(images, reads):
    """Each of `reads` decodes the images of one sample."""

    def cut(read):
        return [cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA) for image in read()]

    list(os.walk(images))
    with ThreadPoolExecutor(cores()) as pool, (images.parent / "pixels").open("wb") as file:
        for resized in pool.map(cut, reads):
            file.writelines(resized)
        os.fsync(file.fileno())


def hash_tars(out):
    for tar in out.glob("*.tar"):
        with tar.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def photograph(count):
    rng, stacks = np.random.default_rng(0), []
    for number in range(count):
        well = microscope.empty_well(rng.uniform(0, 2 * np.pi), rng)
        embryo = anatomy.develop("high", HOURS[number % 2], 0.24, rng)
        place = microscope.resting_place(well, embryo.radius, rng)
        planes = microscope.photograph(well, embryo, place, 120, rng)
        stacks.append([cv2.resize(plane, (SIDE, SIDE)) for plane in planes])
    return stacks


def jpegs(stacks):
    quality = [cv2.IMWRITE_JPEG_QUALITY, 85]
    return [[cv2.imencode(".jpg", plane, quality)[1].tobytes() for plane in stack] for stack in stacks]


def distinct(jpeg, number):
    """Slightly other pixels for each number, or the build would take the copies for duplicates."""
    table, changed = jpeg.index(b"\xff\xdb") + 5, bytearray(jpeg)
    for bit in range(18):
        changed[table + 1 + bit] += number >> bit & 1
    return bytes(changed)


def labelled(images, embryos):
    lines = [f"{name},P{n // 6},{'viable' if n % 5 < 2 else 'nonviable'}" for n, name in enumerate(embryos)]
    (images.parent / "labels.csv").write_text("\n".join(["embryo,patient,viability", *lines]))
    return ["--labels", images.parent / "labels.csv"]


def read_files(paths):
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]


def frames(images, stacks, embryos):
    encoded, reads = jpegs(stacks), []
    for embryo in range(embryos):
        (images / f"E{embryo}").mkdir()
        for number, hour in enumerate(HOURS, 2 * embryo):
            paths = [images / f"E{embryo}/{hour}_{plane}.jpg" for plane in PLANES]
            for path, jpeg in zip(paths, encoded[number % len(encoded)], strict=True):
                path.write_bytes(distinct(jpeg, number))
            reads.append(partial(read_files, paths))
    table = labelled(images, [f"E{embryo}" for embryo in range(embryos)])
    return ["--pattern", "{embryo}/{hpi}_{focal}.jpg", *table], reads


def time_lapses(images, stacks, embryos):
    """Seven planes every quarter of an hour for five days. An embryo's frames are links to one file."""
    encoded, reads = jpegs(stacks), []
    for embryo in range(embryos):
        (original := images.parent / f"{embryo}.jpg").write_bytes(
            distinct(encoded[embryo % len(encoded)][1], embryo)
        )
        for plane in ALL_PLANES:
            (folder := images / f"E{embryo}/F{plane}").mkdir(parents=True)
            for run in range(1, 481):
                os.link(original, f"{folder}/{run}.jpg")
        reads += [partial(read_files, [original] * len(PLANES))] * len(HOURS)
    table = labelled(images, [f"E{embryo}" for embryo in range(embryos)])
    return ["--pattern", "{embryo}/F{focal}/{run}.jpg", "--start", 0.25, "--interval", 15, *table], reads


def databases(images, stacks, slides):
    """Twelve wells a slide, with three planes an hour from 86 to 115 hpi."""

    def read(path, first):
        with closing(sqlite3.connect(path)) as slide:
            found = slide.execute("SELECT Image FROM IMAGES WHERE rowid > ? LIMIT 3", [first])
            return [cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE) for (jpeg,) in found]

    encoded, reads = jpegs(stacks), []
    moments = [(well, hour) for hour in range(86, 116) for well in range(1, 13)]
    for slide in range(slides):
        held = [
            (well, hour, plane, hour, distinct(jpeg, slide * len(moments) + number))
            for number, (well, hour) in enumerate(moments)
            for plane, jpeg in zip(PLANES, encoded[number % len(encoded)], strict=True)
        ]
        path = database(images / f"S{slide}.pdb", held)
        reads += [partial(read, path, 3 * at) for at, (_, hour) in enumerate(moments) if hour in HOURS]
    return labelled(images, [f"S{slide}_{well}" for slide in range(slides) for well in range(1, 13)]), reads


def videos(images, stacks, embryos):
    """A frame an hour from 86 to 115 hpi."""

    def read(path, number):
        video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        video.set(cv2.CAP_PROP_POS_FRAMES, number)
        return [cv2.cvtColor(video.read()[1], cv2.COLOR_BGR2GRAY)]

    paths = [images / f"E{embryo}.mp4" for embryo in range(embryos)]
    for embryo, path in enumerate(paths):
        video = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 10, (SIDE, SIDE), False)
        for number in range(30):
            video.write(np.roll(stacks[embryo % len(stacks)][1], (embryo // len(stacks), number), (0, 1)))
        video.release()
    reads = [partial(read, path, hour - 86) for path in paths for hour in HOURS]
    return ["--start", 86, "--interval", 60, *labelled(images, [path.stem for path in paths])], reads


def tiffs(images, stacks, embryos):
    reads = []
    for embryo in range(embryos):
        for number, hour in enumerate(HOURS, 2 * embryo):
            pages = np.roll(stacks[number % len(stacks)], number // len(stacks), axis=1).astype(np.uint16)
            tifffile.imwrite(path := images / f"E{embryo}_{hour}.tif", 16 * pages, photometric="minisblack")
            reads.append(
                partial(
                    lambda path: [cv2.convertScaleAbs(p, alpha=1 / 16) for p in tifffile.imread(path)], path
                )
            )
    table = labelled(images, [f"E{embryo}" for embryo in range(embryos)])
    return ["--pattern", "{embryo}_{hpi}.tif", *table], reads


def slides(images, _, count):
    """Pyramids of 4,096 px, all tissue, cut into tiles of 256 px."""
    import openslide

    def read(slide, corner):
        return [np.asarray(slide.read_region(corner, 0, (256, 256)).convert("RGB"))]

    rng, reads = np.random.default_rng(0), []
    for number in range(count):
        stain = rng.integers((150, 60, 130), (230, 140, 210), (512, 512, 3), np.uint8)
        with tifffile.TiffWriter(path := images / f"S{number}.tiff") as tiff:
            for level, side in enumerate((4096, 1024, 256)):
                tiff.write(cv2.resize(stain, (side, side)), tile=(256, 256), subfiletype=min(level, 1))
        slide = openslide.OpenSlide(path)
        reads += [partial(read, slide, (x, y)) for y in range(0, 4096, 256) for x in range(0, 4096, 256)]
    return ["--tile", 256, "--group-by", "embryo"], reads
