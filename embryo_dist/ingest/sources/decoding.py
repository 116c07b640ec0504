"""Image files to pixels, for building and for prediction alike. EXIF rotation is not applied."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageFile

from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Unreadable

MAX_PIXELS = 64_000_000
MAX_JPEG_BYTES = 128 * 2**20
_FORMATS = ("PNG", "TIFF", "BMP", "WEBP")

# Pillow warns of its own, higher limit and of odd TIFF tags; OpenCV logs what it also returns.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin)")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


class TooLarge(Unreadable):
    def __init__(self) -> None:
        super().__init__(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels")


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLarge


def decode(file: IO[bytes], colour: bool, page: int = 0) -> np.ndarray:
    """[H, W, 3] RGB if `colour`, else [H, W]; uint8, or uint16 as the file has it."""
    is_jpeg = file.read(2) == b"\xff\xd8"
    file.seek(0)
    if is_jpeg:
        return _decode_jpeg(file.read(MAX_JPEG_BYTES), colour)
    with opened(file) as image:
        image.seek(page)
        check_size(image.height, image.width)
        if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile):  # Pillow would keep the high byte.
            file.seek(0)
            data = np.frombuffer(file.read(), np.uint8)
            _, (deep,) = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(page, page + 1))
            return recolour(deep[..., 2::-1], colour)
        plain = image.mode.startswith(("L", "I", "F")) and image.mode not in ("LA", "LAB")
        return recolour(np.asarray(image if plain else image.convert("RGB")), colour)


@contextmanager
def opened(file: IO[bytes] | str) -> Iterator[ImageFile.ImageFile]:
    """The image, not yet decoded. Whatever goes wrong in the block counts as damage."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise TooLarge from None
    except Image.UnidentifiedImageError:
        raise Unreadable("it is not a JPEG, PNG, TIFF, BMP or WebP image") from None
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, cv2.error) as error:
        raise Unreadable(str(error)) from None


def recolour(pixels: np.ndarray, colour: bool) -> np.ndarray:
    """Grey or RGB integers as `decode` gives them."""
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() >= 2**16:
            raise Unreadable("its pixels are not whole numbers of 8 to 16 bits")
        pixels = pixels.astype(np.uint16)
    if colour == (pixels.ndim == 3):
        return pixels
    return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB if colour else cv2.COLOR_RGB2GRAY)


def _decode_jpeg(data: bytes, colour: bool) -> np.ndarray:
    # Incubators leave out the end marker. Given one, a strict decoder complains only of real damage.
    data += b"\xff\xd9"
    space = "RGB" if colour else "GRAY"
    try:
        check_size(*simplejpeg.decode_jpeg_header(data)[:2])
        try:
            pixels: np.ndarray = simplejpeg.decode_jpeg(data, space)
        except ValueError as complaint:
            if not re.search(r": \d extraneous bytes", str(complaint)):  # Some cameras pad a little.
                raise
            pixels = simplejpeg.decode_jpeg(data, space, strict=False)
    except (ValueError, KeyError) as error:
        lost_rows = "premature end" in str(error).lower()
        raise Unreadable("the JPEG is cut off" if lost_rows else str(error)) from None
    return pixels if colour else pixels[..., 0]


def _peak(planes: Sequence[np.ndarray]) -> int:
    return max((int(plane.max()) for plane in planes if plane.dtype != np.uint8), default=0)


def filled_bits(planes: Sequence[np.ndarray]) -> int | None:
    """The least of 8, 12 and 16 bits that holds a stack's 16-bit planes, if it has any that are not black."""
    peak = _peak(planes)
    return next(bits for bits in (8, 12, 16) if peak < 2**bits) if peak else None


def to_8_bits(planes: Sequence[np.ndarray], bit_depth: int | None) -> list[np.ndarray]:
    """Scale all the planes of a stack alike, from the camera's range and never from their own."""
    if bit_depth and (peak := _peak(planes)) >= 2**bit_depth:
        raise UserError(f"An image holds the value {peak}, so --bit-depth cannot be {bit_depth}: raise it.")
    scale = 255 / (2 ** (bit_depth or filled_bits(planes) or 8) - 1)
    return [plane if plane.dtype == np.uint8 else cv2.convertScaleAbs(plane, alpha=scale) for plane in planes]
