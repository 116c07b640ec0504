from numpy.testing import assert_array_equal

from embryo_dist.shards.reading import open_shards
from tests.ingest.exports import PLANES, build_with, copy_of_package, edit, pixels_of, reasons, save, stack

TOY = '''
"""A file of three focal planes, each 32 by 32 bytes."""

import os

import numpy as np

from embryo_dist.ingest.frames import Unreadable
from embryo_dist.ingest.sources.decoding import recolour

SUFFIXES = (".toy",)


def frames(named, source):
    if os.path.getsize(named.path) != 3 * 32 * 32:
        raise Unreadable("it is cut off")
    for part, focal in enumerate((-15, 0, 15)):
        yield named._replace(part=part, focal=focal)


def read(frame, colour):
    return recolour(np.fromfile(frame.path, np.uint8).reshape(3, 32, 32)[frame.part], colour)
'''


def test_a_source_is_one_file_and_the_line_that_lists_it(tmp_path):
    package = copy_of_package(tmp_path)
    save(package / "ingest/sources/toy.py", TOY)
    edit(package / "ingest/sources/listing.py", "SOURCES = (", 'SOURCES = ("toy", ')

    for name in "ABC":
        save(tmp_path / f"frames/{name}.toy", stack(name).transpose(2, 0, 1).tobytes())
    save(tmp_path / "frames/D.toy", b"cut")
    labels = save(tmp_path / "labels.csv", "file,patient\nA.toy,1\nB.toy,2\nC.toy,3\n")
    assert "Wrote" in build_with(package, images="frames", labels=labels, out="out")
    shards = open_shards(tmp_path / "out")
    assert shards.manifest.preprocessing.planes == PLANES
    assert reasons(shards) == {"D": "unreadable image"}
    for name in "ABC":
        assert_array_equal(pixels_of(shards, name), stack(name))
