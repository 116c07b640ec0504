"""Count the copies that are found, and the embryos that are wrongly joined, for docs/data.md.

    OMP_NUM_THREADS=1 python -m benchmarks.copies DATA

DATA is the folder that EMBRYO_TEST_DATA names.
"""

import argparse
import base64
import time
from pathlib import Path

import cv2
import numpy as np

from embryo_dist.shards.copies import BITS, find_copies, group_copies, phash
from tests.ingest import wells

# Each set's frames, and what tells its embryos apart.
SETS = {
    "sfu": ("sfu/images/*", lambda path: path.name),
    "graded": ("graded/images/*", lambda path: path.name),
    "stork": ("stork/frames/*", lambda path: path.name.split("_")[0]),
    "nantes_frames": ("nantes_frames/embryo_dataset/*/*", lambda path: path.parent.name),
}


def compressed(frame, quality):
    return cv2.imdecode(cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


CHANGES = {
    "JPEG 75": lambda frame: compressed(frame, 75),
    "JPEG 30": lambda frame: compressed(frame, 30),
    "halved": lambda frame: cv2.resize(frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "enlarged": lambda frame: cv2.resize(frame, None, fx=1.5, fy=1.5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name, (files, embryo_of) in SETS.items():
        paths = sorted(data.glob(files))
        frames, embryos = list(map(wells.read, paths)), np.array(list(map(embryo_of, paths)))
        hashes = list(map(phash, frames))
        print(
            f"{name}: {len(frames)} frames, {(embryos[group_copies(hashes)] != embryos).sum()} wrongly joined"
        )
        for how, change in CHANGES.items():
            found = find_copies([phash(change(frame)) for frame in frames], hashes)
            print(f"  {how}: {((found >= 0) & (embryos[found] == embryos)).sum()} found")
    random = np.random.default_rng(0)
    for count in (100_000, 400_000):
        hashes = [base64.b64encode(random.bytes(BITS // 8)).decode() for _ in range(count)]
        began = time.process_time()
        group_copies(hashes)
        print(f"{count:,} random hashes: {time.process_time() - began:.1f} CPU seconds")


if __name__ == "__main__":
    main()
