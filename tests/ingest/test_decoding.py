import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Unreadable
from embryo_dist.ingest.sources.decoding import decode, to_8_bits
from tests.ingest.exports import build, encode, noise, reasons, save

RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


WRITERS = {
    "png": lambda pixels: encode(pixels, "PNG"),
    "rgb png": lambda pixels: cv2.imencode(".png", np.dstack([pixels] * 3))[1].tobytes(),
    "tiff": tiff,
    "rgb tiff": lambda pixels: tiff(np.dstack([pixels] * 3), photometric="rgb"),
    "big-endian tiff": lambda pixels: tiff(pixels, byteorder=">"),
}


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_ramp_keeps_its_contrast_at_any_depth(bits, kind):
    deep = np.rint(RAMP / 255 * (2**bits - 1)).astype(np.uint16)
    (read,) = to_8_bits([decode(io.BytesIO(WRITERS[kind](deep)), colour=False)], None)
    np.testing.assert_array_equal(read, RAMP)


def test_the_planes_of_a_stack_share_one_scale():
    dim, bright = np.full((2, 2), 257, np.uint16), np.full((2, 2), 4095, np.uint16)
    assert [plane[0, 0] for plane in to_8_bits([dim // 2, bright], None)] == [8, 255]
    assert to_8_bits([dim], 10)[0][0, 0] == 64
    with pytest.raises(UserError, match="--bit-depth cannot be 10"):
        to_8_bits([bright], 10)


def test_a_jpeg_may_lack_its_end_marker_but_no_data():
    data = encode(noise(shape=(64, 64)))
    np.testing.assert_array_equal(decode(io.BytesIO(data[:-2]), colour=False), Image.open(io.BytesIO(data)))
    for kept in range(2, len(data) - 3, 37):
        for ending in (b"", b"\xff\xd9", bytes(9000)):
            with pytest.raises(Unreadable):
                decode(io.BytesIO(data[:kept] + ending), colour=False)


def test_exif_rotation_is_ignored():
    exif = Image.Exif()
    exif[0x0112] = 6
    for kind in ("JPEG", "PNG"):
        read = decode(io.BytesIO(encode(RAMP, kind, exif=exif)), colour=False)
        np.testing.assert_allclose(read, RAMP, atol=2)


def test_an_absurd_image_is_refused_from_its_header(tmp_path):
    for name, side in {"large": 9000, "huge": 60000}.items():
        png = bytearray(encode(noise(), "PNG"))
        png[16:24] = struct.pack(">II", side, side)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        save(tmp_path / f"frames/{name}.png", png)
    jpeg = bytearray(encode(noise()))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 60000, 60000)
    save(tmp_path / "frames/jpeg.jpg", jpeg)
    save(tmp_path / "frames/fine.png", noise())
    found = reasons(build(tmp_path / "out", images=tmp_path / "frames"))
    assert found == dict.fromkeys(("large", "huge", "jpeg"), "too large: over the limit of 64 megapixels")
