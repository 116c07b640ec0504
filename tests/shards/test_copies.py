import base64
import io

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.sparse.csgraph import connected_components

from embryo_dist.ingest.sources.decoding import decode
from embryo_dist.shards.copies import BITS, find_copies, group_copies, image_hashes, phash
from embryo_dist.shards.reading import open_shards
from tests.ingest.exports import encode, noise, well
from tests.packing import pack

COPIES = {
    "exact": lambda frame: frame,
    "in colour": lambda frame: np.dstack([frame] * 3),
    "compressed": lambda frame: np.asarray(Image.open(io.BytesIO(encode(frame, quality=60)))),
    "halved": lambda frame: np.asarray(Image.fromarray(frame).reduce(2)),
    "enlarged": lambda frame: cv2.resize(frame, None, fx=1.7, fy=1.7),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_copies_are_found_and_other_embryos_in_the_same_well_are_not(copy):
    found = find_copies([phash(copy(well(n))) for n in range(10, 30)], [phash(well(n)) for n in range(20)])
    assert found.tolist() == [*range(10, 20), *[-1] * 10]


@pytest.mark.parametrize(("folder", "files"), [("sfu", "*"), ("graded", "*"), ("stork", "*_0_*")])
def test_real_embryos_are_copies_of_themselves_alone(real_data, folder, files):
    paths = sorted((real_data / folder).glob(f"*/{files}.jpg"))
    frames = [decode(io.BytesIO(path.read_bytes()), colour=False) for path in paths]
    copies = [phash(COPIES["compressed"](COPIES["halved"](frame))) for frame in frames]
    assert find_copies(copies, map(phash, frames)).tolist() == [*range(len(frames))]


def test_shards_agree_whatever_their_ids_and_channels(tmp_path):
    def hashes(name, pixels, **options):
        samples = pd.DataFrame({"embryo": [f"{name}{n}" for n in range(4)], "patient": name, "split": "test"})
        return image_hashes(open_shards(pack(tmp_path / name, pixels, samples, **options)))

    stacks = noise(shape=(4, 32, 32, 3))
    stacks[2], stacks[3] = 10, 200  # Blank images are copies only if they are equal.
    grey = hashes("grey", stacks[::-1, ..., 1:2])
    assert group_copies(grey).tolist() == [0, 1, 2, 3]
    assert find_copies(hashes("planes", stacks), grey).tolist() == [3, 2, 1, 0]
    colour = hashes("colour", stacks[..., 1:2].repeat(3, axis=3), colour=True)
    assert find_copies(colour, grey).tolist() == [3, 2, 1, 0]


def test_groups_are_those_of_comparing_every_pair():
    random = np.random.default_rng(0)
    originals = random.random((60, BITS)) < 0.5
    bits = originals[random.integers(60, size=300)] ^ (random.random((300, BITS)) < 0.025)
    _, component = connected_components((bits[:, None] != bits).sum(axis=2) < 100)
    groups = group_copies(base64.b64encode(np.packbits(row)).decode() for row in bits)
    assert groups.tolist() == [component.tolist().index(label) for label in component]


def test_any_part_of_a_hash_can_match_and_an_empty_one_never_does():
    one, other = phash(well(0)), phash(well(1))
    assert find_copies([f"{'a' * 16} {one}", "b" * 16, other, ""], ["", "b" * 16, one]).tolist() == [
        2,
        1,
        -1,
        -1,
    ]
    assert find_copies([one], []).tolist() == [-1]
