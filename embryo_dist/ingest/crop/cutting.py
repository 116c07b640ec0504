"""Cut samples from moments on many threads, in order. Decoding, locating and resizing release the GIL."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.crop.cropping import Cropper, make_cropper
from embryo_dist.ingest.crop.tiles import Mask, Tiler
from embryo_dist.ingest.frames import Moment, Rejection, Sample
from embryo_dist.shards.copies import central_image, digest_of, phash
from embryo_dist.shards.reading import Pixels
from embryo_dist.threads import read_ahead

Cutter = Cropper | Tiler


def make_cutter(
    source: SourceOptions, wanted: Preprocessing, embryos: Collection[str], masks: Mapping[str, Mask]
) -> Cutter:
    wanted = replace(wanted, bit_depth=source.bit_depth or wanted.bit_depth)
    return Tiler(wanted, wanted.tiling, masks) if wanted.tiling else make_cropper(source, wanted, embryos)


def cut(
    cutter: Cutter, chosen: Iterable[Moment | Rejection], threads: int, *, hashes: bool
) -> Iterator[Sample | Rejection | None]:
    """What each moment gives, then None to mark its end. With `hashes`, samples get their image hashes."""

    def parts() -> Iterator[Moment | Rejection | None]:
        for moment in chosen:
            yield from cutter.parts(moment) if isinstance(moment, Moment) else [moment]
            yield None

    def cut_part(part: Moment | Rejection | None) -> Sample | Rejection | None:
        result = cutter(part) if isinstance(part, Moment) else part
        if not isinstance(result, tuple):
            return result
        sample, original = result
        return _with_hashes(sample, original, cutter.wanted) if hashes else sample

    return read_ahead(cut_part, parts(), threads=threads, window=8 * threads)


def _with_hashes(sample: Sample, original: Pixels, wanted: Preprocessing) -> Sample:
    """The hash of the `original` frame outlasts another crop; that of the crop finds it without a frame."""
    stored = central_image(sample.pixels, wanted.colour)
    images = [stored] if wanted.tiling or np.array_equal(original, stored) else [original, stored]
    return replace(sample, digest=digest_of(original), phash=" ".join(map(phash, images)))
