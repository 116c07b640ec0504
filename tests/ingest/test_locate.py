import itertools
from dataclasses import replace

import numpy as np
import pytest

from embryo_dist.ingest.crop.locate import locate
from tests.ingest import wells

MEDIAN, WORST = 12, 30
"""Pixels of a 500 px frame."""
HARD = {"well at 60% of the size", "featureless cavity"}
"""Variations under which one frame in twenty may be missed."""


@pytest.fixture(scope="module")
def real(real_data):
    return wells.marked_frames(real_data)


@pytest.fixture(scope="module")
def synthetic():
    return wells.synthetic_frames(20)


def check(frames, misses=0):
    found = [locate(marked.frame) for marked in frames]
    errors = np.array([marked.error(at) for marked, at in zip(frames, found, strict=True)])
    assert np.median(errors) <= MEDIAN
    assert sum(errors > WORST) <= misses
    assert sum(not at.present for at in found) <= misses
    ratios = [at.diameter / marked.diameter for marked, at in zip(frames, found, strict=True)]
    assert np.median(ratios) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("variation", wells.VARIATIONS)
def test_real_embryos_are_found(real, variation):
    check(list(map(wells.VARIATIONS[variation], real)), misses=variation in HARD)


def test_real_embryos_are_found_in_the_neighbouring_planes(real_data):
    check(wells.other_planes(real_data, (-15, 15)))


def test_no_real_frame_is_called_empty(real_data):
    paths = wells.real_paths(real_data)
    assert len(paths) > 150
    assert [path.name for path in paths if not locate(wells.read(path)).present] == []


def test_real_wells_with_the_embryo_painted_out_are_empty(real):
    for marked in real:
        emptied = wells.emptied(marked)
        for variation in ("burnt-in text", "debris", "noise of 8 grey levels", "JPEG quality 25"):
            emptied[variation] = wells.VARIATIONS[variation](
                replace(marked, frame=emptied["inpainted"])
            ).frame
        assert [way for way, frame in emptied.items() if locate(frame).present] == [], marked.name


@pytest.mark.parametrize("variation", ["as they are", "4:3 frame", "1200 px", "burnt-in text", "debris"])
def test_synthetic_embryos_are_found(synthetic, variation):
    check(list(map(wells.VARIATIONS[variation], synthetic)))


def test_synthetic_empty_wells_are_empty():
    assert not any(locate(frame).present for frame in wells.synthetic_empty_frames(20))


@pytest.mark.parametrize("shape", [(500, 500), (480, 640), (1, 1), (10, 3000), (3000, 2)])
@pytest.mark.parametrize(("grey", "noise"), [(0, 0), (255, 0), (3, 1), (128, 5)])
def test_a_blank_frame_of_any_shape_is_empty(shape, grey, noise):
    found = locate(np.random.default_rng(0).normal(grey, noise, shape).clip(0, 255).astype(np.uint8))
    assert not found.present
    assert 0 <= found.confidence < 0.5
    assert 0 <= found.x <= shape[1] and 0 <= found.y <= shape[0]


def test_two_embryos_are_told_from_one(synthetic):
    assert all(locate(marked.frame).alone for marked in synthetic)
    assert not any(locate(wells.side_by_side(*pair)).alone for pair in itertools.pairwise(synthetic[:8]))


def test_two_real_embryos_are_told_from_one(real, real_data):
    assert not any(locate(wells.side_by_side(*pair)).alone for pair in itertools.pairwise(real[:14]))
    paths = [
        *wells.real_paths(real_data),
        *real_data.glob("sfu/images/*"),
        *real_data.glob("graded/images/*"),
    ]
    assert [path.name for path in paths if not locate(wells.read(path)).alone] == []
