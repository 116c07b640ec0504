import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest import contact_sheet
from embryo_dist.ingest.samples import read_samples
from tests.ingest import wells
from tests.ingest.exports import build, noise, pixels_of, reasons, save


@pytest.mark.parametrize(
    ("side", "hpi", "crop_size", "window"),
    [(500, 90, None, 280), (500, 115, None, 300), (800, 115, None, 480), (800, 115, 200, 200)],
)
def test_the_window_is_the_papers_and_scales_with_the_frame(tmp_path, side, hpi, crop_size, window):
    frame = noise(shape=(side, side))
    save(tmp_path / f"frames/007_{hpi}.png", frame)
    centres = save(tmp_path / "centres.csv", "Embryo ID;X;Y\n7;260,0;245\n")
    shards = build(
        tmp_path / "out", images=tmp_path / "frames", pattern="{embryo}_{hpi}.png", hpi=hpi,
        crop="detect", size=window, crop_size=crop_size, centres=centres,
    )  # fmt: skip
    half = window // 2
    expected = frame[245 - half : 245 + half, 260 - half : 260 + half]
    np.testing.assert_array_equal(pixels_of(shards, "007")[..., 0], expected)
    assert shards.samples[["x", "y"]].values.tolist() == [["260.0", "245.0"]]


def test_a_window_in_a_corner_never_shows_the_caption(tmp_path):
    frame = np.full((500, 500), 90, np.uint8)
    for text, x in (("Well 07", 8), ("113.4 h", 385)):
        cv2.putText(frame, text, (x, 490), 0, 0.8, 255, 2)
    for name in ("left", "right"):
        save(tmp_path / f"frames/{name}.png", frame)
    centres = save(tmp_path / "centres.csv", "embryo,x,y\nleft,120,380\nright,380,380\n")
    shards = build(tmp_path / "out", images=tmp_path / "frames", crop="detect", centres=centres)
    assert (shards.read(np.arange(2)) == 90).all()


def test_empty_wells_are_left_out_and_the_least_certain_shown_first(tmp_path, monkeypatch):
    marked = wells.synthetic_frames(4)
    for one in marked:
        save(tmp_path / "frames" / one.name, one.frame)
    save(tmp_path / "frames/nothing.png", wells.synthetic_empty_frames(1)[0])
    shown, write = [], contact_sheet._lay_out
    monkeypatch.setattr(contact_sheet, "_lay_out", lambda *sheet: shown.extend(sheet[0]) or write(*sheet))
    shards = build(tmp_path / "out", images=tmp_path / "frames", crop="detect")
    assert reasons(shards) == {"nothing": "empty well"}
    found = shards.samples.set_index("embryo")[["x", "y", "confidence"]].astype(float)
    assert max(one.error(found.loc[one.name.removesuffix(".png")]) for one in marked) < 30
    order = [embryo for embryo, *_ in shown]
    assert order[-1] == "nothing"
    assert found.loc[order[:-1], "confidence"].is_monotonic_increasing
    assert Image.open(tmp_path / "out/contact_sheet.png").width > 5 * 160
    assert (
        len(build(tmp_path / "all", images=tmp_path / "frames", crop="detect", keep_empty=True).samples) == 5
    )


def test_real_crops_are_centred_on_the_marked_embryos(tmp_path, real_data):
    stork = real_data / "stork"
    shards = build(
        tmp_path, images=stork / "frames", labels=stork / "labels.csv",
        pattern="{embryo}_{focal}_{*}.jpg", group_by="embryo", crop="detect",
    )  # fmt: skip
    marked = pd.read_csv(real_data / "centres.csv").query("image.str.startswith('stork/')")
    marked.index = marked["image"].str.extract(r"/(\d+)_")[0]
    errors = np.hypot(
        *(shards.samples.set_index("embryo")[["x", "y"]].astype(float) - marked[["x", "y"]]).T.values
    )
    assert len(errors) == 14
    assert np.median(errors) <= 12
    assert errors.max() <= 30


def test_prediction_asks_for_the_detector_that_cropped_the_shards(tmp_path):
    images = save(tmp_path / "frames/e.png", noise()).parent
    other = save(tmp_path / "detector/model.safetensors", b"other weights").parent
    for detector in (None, other):
        with pytest.raises(UserError, match=r"SHA-256 abc.*--detector"):
            source = SourceOptions(images=images, detector=detector)
            next(read_samples(source, Preprocessing(size=8, channels=1, detector="abc")))


def test_a_corrected_centre_outlasts_an_extension(tmp_path):
    images = save(tmp_path / "frames/e.png", wells.synthetic_frames(1)[0].frame).parent
    centres = save(tmp_path / "centres.csv", "embryo,x,y\ne,50,60\n")
    build(tmp_path / "old", images=images, crop="detect", centres=centres)
    new = build(tmp_path / "new", images=images, crop="detect", extend=tmp_path / "old")
    assert new.samples[["x", "y"]].values.tolist() == [["50.0", "60.0"]]


def test_prediction_remembers_the_bit_depth(tmp_path):
    images = save(tmp_path / "frames/e.png", np.full((32, 32), 1023, np.uint16)).parent
    shards = build(tmp_path / "out", images=images, bit_depth=10)
    (sample,) = read_samples(SourceOptions(images=images), shards.manifest.preprocessing)
    assert sample.pixels.min() == pixels_of(shards, "e").min() == 255


@pytest.mark.parametrize("planes", [(45,), (0, 30, 45), (-45, -30)])
def test_the_embryo_is_found_in_the_central_plane_whichever_are_stored(tmp_path, planes):
    (marked,) = wells.synthetic_frames(1)
    for focal in range(-45, 46, 15):
        save(
            tmp_path / f"frames/e_{focal}.png",
            np.full_like(marked.frame, 100 + focal) if focal else marked.frame,
        )
    source = {"images": tmp_path / "frames", "pattern": "{embryo}_{focal}.png"}
    shards = build(tmp_path / "out", **source, crop="detect", planes=planes)
    assert marked.error(shards.samples[["x", "y"]].astype(float).iloc[0]) < 12
    assert (pixels_of(shards, "e")[..., -1] == 100 + planes[-1]).all()
    (sample,) = read_samples(SourceOptions(**source), shards.manifest.preprocessing)
    np.testing.assert_array_equal(sample.pixels, pixels_of(shards, "e"))


@pytest.mark.parametrize("centre", ["0.5;0.48", "250;1,260", "250;1 260"])
def test_a_centre_that_is_not_in_frame_pixels_is_refused(tmp_path, centre):
    images = save(tmp_path / "frames/e.png", noise(shape=(500, 500))).parent
    centres = save(tmp_path / "centres.csv", f"embryo;x;y\ne;{centre}\n")
    with pytest.raises(UserError, match="outside its frame"):
        build(tmp_path / "out", images=images, crop="detect", centres=centres)


def test_a_dim_frame_is_never_stored_brighter_than_a_bright_one(tmp_path):
    for name, level in (("dim", 4000), ("bright", 8000)):
        save(tmp_path / f"frames/{name}.png", np.full((32, 32), level, np.uint16))
    with pytest.raises(UserError, match=r"fill 12 bits and others 16.*--bit-depth"):
        build(tmp_path / "out", images=tmp_path / "frames")
    shards = build(tmp_path / "out", images=tmp_path / "frames", bit_depth=14)
    assert [pixels_of(shards, name).max() for name in ("dim", "bright")] == [62, 125]
