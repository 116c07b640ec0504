"""Cut samples from moments on many threads, in order. Decoding, locating and resizing release the GIL."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.crop.cropping import Cropper, cropper
from embryo_dist.ingest.crop.survey import fit_scales, fit_window
from embryo_dist.ingest.crop.tiles import Mask, Tiler
from embryo_dist.ingest.frames import Moment, Rejection, Sample
from embryo_dist.ingest.sources.index import Index
from embryo_dist.threads import cores, read_ahead

MOST_WORKERS = 32


@dataclass(frozen=True)
class Cutter:
    """Crops each moment, or cuts it into tiles."""

    parts: Callable[[Moment], Iterable[Moment | Rejection]]
    cut_one: Cropper | Tiler
    workers: int

    @classmethod
    def of(
        cls,
        source: SourceOptions,
        wanted: Preprocessing,
        embryos: Collection[str],
        masks: Mapping[str, Mask] | None = None,
    ) -> "Cutter":
        workers = source.workers or min(cores(), MOST_WORKERS)
        wanted = replace(wanted, bit_depth=source.bit_depth or wanted.bit_depth)
        if wanted.tiling:
            tiler = Tiler(wanted, wanted.tiling, masks or {})
            return cls(tiler.tiles, tiler, workers)
        return cls(lambda moment: [moment], cropper(source, wanted, embryos), workers)

    def fitted(self, index: Index, embryos: Collection[str], earlier: Preprocessing | None) -> "Cutter":
        """With a window that suits these embryos: a new one, or else that of an `earlier` set, to scale."""
        if not isinstance(self.cut_one, Cropper) or self.cut_one.wanted.crop == "none":
            return self
        if earlier:
            return replace(self, cut_one=fit_scales(self.cut_one, index, embryos, earlier.hpi, self.workers))
        return replace(self, cut_one=fit_window(self.cut_one, index, embryos, self.workers))

    def cut(self, chosen: Iterable[Moment | Rejection]) -> Iterator[Sample | Rejection | None]:
        """What each moment gives, then None to mark its end."""

        def parts() -> Iterator[Moment | Rejection | None]:
            for moment in chosen:
                yield from self.parts(moment) if isinstance(moment, Moment) else [moment]
                yield None

        def cut_part(part: Moment | Rejection | None) -> Sample | Rejection | None:
            return self.cut_one(part) if isinstance(part, Moment) else part

        return read_ahead(cut_part, parts(), threads=self.workers, window=8 * self.workers)
