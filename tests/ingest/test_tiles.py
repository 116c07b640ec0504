import tracemalloc

import numpy as np
import pytest
import tifffile

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.crop.tiles import tissue_shares
from embryo_dist.ingest.samples import read_samples
from embryo_dist.ingest.sources import slides
from tests.ingest.exports import build, noise, pixels_of, reasons, save
from tests.ingest.test_sources import recipe

TILE = 64


def biopsy(name):
    """Glass, with stained tissue over the first three tiles of the second row and a sliver of the fourth."""
    pixels = np.full((200, 340, 3), 245, np.uint8)
    pixels[64:128, :200] = noise(name, shape=(64, 200, 3)) // 8 + np.array([190, 90, 160], np.uint8)
    return pixels


def pyramid(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for level, step in enumerate((1, 4)):
            options = {"tile": (64, 64), "photometric": "rgb", "compression": "zlib", "subfiletype": level}
            tiff.write(pixels[::step, ::step], **options)
    return path


def test_tiles_are_the_tissue_and_stay_with_their_image(tmp_path):
    for number in range(10):
        save(tmp_path / f"images/{'ab'[number % 2]}/s{number}.png", biopsy(number))
    save(tmp_path / "images/a/glass.png", np.full((100, 100, 3), 245, np.uint8))
    options = {"images": tmp_path / "images", "pattern": "{label}/{embryo}.png"}
    shards = build(tmp_path / "out", **options, tile=TILE, size=TILE)
    assert set(shards.samples["embryo"]) == {
        f"s{number}_{x}_64" for number in range(10) for x in (0, 64, 128)
    }
    assert shards.samples.groupby("slide")[["split", "label", "patient"]].nunique().max().tolist() == [
        1,
        1,
        1,
    ]
    assert reasons(shards) == {"glass": "no tile with enough tissue"}
    np.testing.assert_array_equal(pixels_of(shards, "s3_128_64"), biopsy(3)[64:128, 128:192])
    read = {
        tile.embryo: tile for tile in read_samples(SourceOptions(**options), shards.manifest.preprocessing)
    }
    np.testing.assert_array_equal(read["s3_128_64"].pixels, pixels_of(shards, "s3_128_64"))

    new = save(tmp_path / "more/b/new.png", biopsy("new")).parents[1]
    more = build(tmp_path / "next", **options | {"images": new}, size=None, extend=tmp_path / "out")
    assert (len(more.samples), reasons(more)) == (33, reasons(shards))


def test_the_panda_recipe_reads_each_providers_masks(tmp_path):
    pytest.importorskip("openslide")
    marks = np.zeros((200, 340, 3), np.uint8)
    marks[64:128, :200, 0] = 1
    marks[64:128, 64:128, 0] = 2
    marks[64:68, 128:192, 0] = 4
    for name in ("r", "k", "unmasked"):
        pyramid(tmp_path / f"panda/train_images/{name}.tiff", biopsy(name))
    for name in ("r", "k"):
        pyramid(tmp_path / f"panda/train_label_masks/{name}_mask.tiff", marks)
    rows = "r,radboud,4,4+4\nk,karolinska,1,3+3\nunmasked,radboud,0,negative\n"
    table = save(tmp_path / "panda/train.csv", f"image_id,data_provider,isup_grade,gleason_score\n{rows}")
    options = recipe("panda") | {"tile": TILE, "size": TILE}
    shards = build(tmp_path / "out", images=tmp_path / "panda", labels=table, **options)
    tiles = shards.samples.set_index("embryo")
    found = {
        name: [tiles.at[f"{name}_{x}_64", "mask"] for x in (0, 64, 128)] for name in ("r", "k", "unmasked")
    }
    # A sliver of cancer makes a tile neither benign nor cancer.
    assert found == {"r": ["benign", "benign", ""], "k": ["benign", "cancer", "benign"], "unmasked": [""] * 3}
    assert tiles.at["k_0_64", "isup_grade"] == "1"
    np.testing.assert_array_equal(pixels_of(shards, "r_64_64"), biopsy("r")[64:128, 64:128])


def test_memory_does_not_grow_with_the_slide(tmp_path):
    pytest.importorskip("openslide")
    peaks = []
    for side in (1024, 4096):
        tile, count = np.full((256, 256, 3), (190, 90, 160), np.uint8), (side // 256) ** 2
        options = {"shape": (side, side, 3), "dtype": np.uint8, "tile": (256, 256), "compression": "zlib"}
        tifffile.imwrite(tmp_path / f"{side}.tiff", iter([tile] * count), **options)
        tracemalloc.start()
        shares = tissue_shares(slides.open_slide(str(tmp_path / f"{side}.tiff"), None), 256)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert shares.sum() == count
    assert peaks[1] < 1.5 * peaks[0]


def test_a_slide_without_openslide_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(slides, "_openslide", lambda: None)
    with pytest.raises(UserError, match="the `slides` extra"):
        build(tmp_path / "out", images=save(tmp_path / "a.svs", b"II*\0"), tile=TILE)


def test_a_real_slide_gives_its_tissue_pixel_for_pixel(tmp_path, real_data):
    openslide = pytest.importorskip("openslide")
    path = real_data / "slides/cmu-1-small-region.svs"
    shards = build(tmp_path, images=path, tile=256, size=256)
    slide = openslide.OpenSlide(path)
    whole = np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    for y in range(0, len(whole) - 255, 256):
        for x in range(0, whole.shape[1] - 255, 256):
            tile, name = whole[y : y + 256, x : x + 256], f"{path.stem}_{x}_{y}"
            stained = (tile.min(2) < 210).mean()
            if name in set(shards.samples["embryo"]):
                assert stained > 0.3
                np.testing.assert_array_equal(pixels_of(shards, name), tile)
            else:
                assert stained < 0.55


def test_real_tiles_stay_in_their_images_split(tmp_path, real_data):
    shards = build(tmp_path, images=real_data / "gleason", pattern="{label}/{embryo}.jpg", tile=375)
    assert shards.samples.groupby("slide")["split"].nunique().tolist() == [1] * 100
    assert shards.samples.groupby("split")["label"].nunique().tolist() == [4, 4, 4]
