"""Score and time the locator and the detection CNN on real frames, for docs/detection.md and performance.md.

    OMP_NUM_THREADS=1 python -m benchmarks.locate DATA [--cnn]

DATA is the folder that EMBRYO_TEST_DATA names. The CNN is trained twice, each time from the locator's
answers on half of the STORK embryos, and each frame is scored by the one that never saw its embryo.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from embryo_dist.ingest.crop.locate import locate
from tests.ingest import wells


def cross_validated(data, scratch):
    """A function from a frame's name to a detector that did not train on that embryo."""
    from embryo_dist.config.detector import DetectorConfig
    from embryo_dist.detector.finder import load_detector
    from embryo_dist.detector.train import train_detector

    def embryo(path):
        return Path(path).name.split("_")[0]

    paths = sorted((data / "stork/frames").glob("*.jpg"))
    embryos, detectors = sorted(set(map(embryo, paths))), []
    for half in (0, 1):
        (images := scratch / f"frames{half}").mkdir()
        for path in paths:
            if embryo(path) in embryos[half::2]:
                shutil.copy(path, images)
        config = DetectorConfig(images=images, pattern="{embryo}_{focal}_{*}.jpg", out=scratch / f"run{half}")
        began = time.process_time()
        detectors.append(load_detector(train_detector(config)))
        print(f"trained in {time.process_time() - began:.0f} CPU seconds")
    return lambda name: detectors[embryo(name) in embryos[0::2]]


def report(data, finder):
    def find(frames):
        return [finder(marked.name)(marked.frame) for marked in frames]

    marked = wells.marked_frames(data)
    cases = {name: list(map(vary, marked)) for name, vary in wells.VARIATIONS.items()}
    cases |= {f"planes ±{focal}": wells.other_planes(data, (-focal, focal)) for focal in (15, 30, 45)}
    print(f"{'':26}median  worst  called empty")
    for name, frames in cases.items():
        found = find(frames)
        errors = [frame.error(at) for frame, at in zip(frames, found, strict=True)]
        missed = sum(not at.present for at in found)
        print(f"{name:26}{np.median(errors):6.1f} {max(errors):6.1f}  {missed} of {len(frames)}")

    real = [finder(path)(wells.read(path)) for path in wells.real_paths(data)]
    empty = find([replace(one, frame=frame) for one in marked for frame in wells.emptied(one).values()])
    for name, found in (("all real frames", real), ("painted-out wells", empty)):
        confidences = [at.confidence for at in found]
        print(
            f"{name}: {sum(not at.present for at in found)} of {len(found)} called empty, "
            f"confidence {min(confidences):.2f} to {max(confidences):.2f}"
        )
    frames = [one for one in marked if len(one.frame) == 500] * 20
    began = time.process_time()
    find(frames)
    print(f"{(time.process_time() - began) / len(frames) * 1000:.1f} CPU ms a 500 px frame")


def report_pairs(data):
    """Only the locator looks for a second embryo."""
    paths = [*wells.real_paths(data), *data.glob("sfu/images/*"), *data.glob("graded/images/*")]
    singles = [locate(wells.read(path)) for path in paths]
    pairs = [locate(wells.side_by_side(*two)) for two in itertools.combinations(wells.marked_frames(data), 2)]
    for name, found in (("real frames of one embryo", singles), ("two pasted side by side", pairs)):
        print(f"{name}: {sum(not at.alone for at in found)} of {len(found)} called two embryos")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cnn", action="store_true")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        report(
            options.data, cross_validated(options.data, Path(scratch)) if options.cnn else lambda _: locate
        )
    report_pairs(options.data)


if __name__ == "__main__":
    main()
