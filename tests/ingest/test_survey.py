from dataclasses import replace

import numpy as np
import pytest

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.samples import read_samples
from tests.ingest import wells
from tests.ingest.exports import build, pixels_of, reasons, save

SIZES = np.linspace(0.92, 1.08, 6)


@pytest.fixture(scope="module")
def embryos():
    return wells.synthetic_frames(len(SIZES))


def camera(folder, embryos, share, side=300):
    """Embryos of rising size, which span about this share of their frames."""
    for number, marked in enumerate(embryos):
        save(folder / f"{folder.name}{number}.png", wells.field(marked, share * SIZES[number], side))
    return folder


def fill(pixels):
    """How much of a crop's width its embryo takes."""
    columns = np.flatnonzero(np.abs(pixels[..., 0] - float(pixels[0, 0, 0])).max(axis=0) > 12)
    return (np.ptp(columns) + 1) / len(pixels)


def crops(images, preprocessing):
    return {one.embryo: one.pixels for one in read_samples(SourceOptions(images=images), preprocessing)}


def detect(out, images, **options):
    return build(out, images=images, crop="detect", size=96, **options)


@pytest.mark.parametrize(("share", "side"), [(0.13, 900), (0.25, 500), (0.62, 300), (0.8, 500)])
def test_one_window_holds_every_embryo_on_any_camera(tmp_path, embryos, share, side):
    shards = detect(tmp_path / "out", camera(tmp_path / "e", embryos[:1] * len(SIZES), share, side))
    fills = [fill(pixels_of(shards, f"e{number}")) for number in range(len(SIZES))]
    assert 0.7 < min(fills) < max(fills) < 1
    assert fills[-1] / fills[0] == pytest.approx(SIZES[-1] / SIZES[0], abs=0.06)


@pytest.mark.parametrize(("share", "side"), [(0.45, 300), (0.58, 500)])
def test_the_papers_window_stays_where_it_suits_and_for_the_papers_frames(tmp_path, embryos, share, side):
    shards = detect(tmp_path / "out", camera(tmp_path / "e", embryos, share, side))
    assert shards.manifest.preprocessing.window is None


@pytest.fixture(scope="module")
def trained(tmp_path_factory, embryos):
    folder = tmp_path_factory.mktemp("trained")
    return detect(folder / "out", camera(folder / "own", embryos, 0.45))


@pytest.mark.parametrize(
    ("share", "side", "count"), [(0.8, 400, 6), (0.8, 300, 6), (0.8, 400, 1), (0.2, 700, 6)]
)
def test_another_cameras_embryos_are_cropped_to_the_same_size(tmp_path, embryos, trained, share, side, count):
    found = crops(camera(tmp_path / "e", embryos[:count], share, side), trained.manifest.preprocessing)
    for number in range(count):
        expected = fill(pixels_of(trained, f"own{number}"))
        assert fill(found[f"e{number}"]) == pytest.approx(expected, abs=0.08)


def test_own_frames_give_the_stored_pixels_beside_another_cameras(tmp_path, embryos, trained):
    camera(tmp_path / "frames/own", embryos, 0.45)
    camera(tmp_path / "frames/other", embryos, 0.8, 400)
    found = crops(tmp_path / "frames", trained.manifest.preprocessing)
    extended = detect(tmp_path / "out", tmp_path / "frames", extend=trained.location)
    for name in trained.samples["embryo"]:
        np.testing.assert_array_equal(found[name], pixels_of(trained, name))
    for name in found:
        np.testing.assert_array_equal(found[name], pixels_of(extended, name))


def test_one_small_embryo_stays_small(tmp_path, embryos, trained):
    (pixels,) = crops(camera(tmp_path / "e", embryos[:1], 0.34), trained.manifest.preprocessing).values()
    assert fill(pixels) < 0.8 * fill(pixels_of(trained, "own0"))


def test_format_1_keeps_its_window_for_all_frames(tmp_path, embryos, trained):
    images = camera(tmp_path / "e", embryos, 0.8)
    fixed = detect(tmp_path / "out", images, crop_size=180)
    found = crops(images, replace(trained.manifest.preprocessing, camera=None))
    np.testing.assert_array_equal(found["e0"], pixels_of(fixed, "e0"))


def test_a_closer_look_finds_no_embryo_in_empty_wells(tmp_path):
    for number, frame in enumerate(wells.synthetic_empty_frames(6)):
        save(tmp_path / f"frames/{number}.png", frame)
    with pytest.raises(UserError, match=r"Every embryo was left out.*empty well"):
        detect(tmp_path / "out", tmp_path / "frames")


def test_two_embryos_are_set_aside_until_one_is_chosen(tmp_path, embryos):
    images = camera(tmp_path / "e", embryos[:1], 0.45)
    save(images / "pair.png", wells.side_by_side(*embryos[:2]))
    assert reasons(detect(tmp_path / "out", images, keep_empty=True)) == {"pair": "two embryos"}
    centres = save(tmp_path / "centres.csv", "embryo,x,y\npair,150,150\n")
    assert reasons(detect(tmp_path / "chosen", images, centres=centres)) == {}


@pytest.mark.parametrize(("name", "count"), [("sfu", 249), ("graded", 423)])
def test_real_sets_build_whole(tmp_path, real_data, capsys, name, count):
    samples = detect(tmp_path, real_data / name / "images").samples
    assert len(samples) == count
    assert "clips" not in capsys.readouterr().out
    if name == "sfu":  # Its authors put each embryo near the middle; a cell mass lies well off it.
        shapes = [wells.read(real_data / f"sfu/images/{embryo}.jpg").shape for embryo in samples["embryo"]]
        off = np.abs(samples[["y", "x"]].astype(float).to_numpy() / shapes - 0.5).max(axis=1)
        assert (off > 0.15).sum() <= 5
