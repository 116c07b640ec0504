"""The one reader and cropper behind `shards build` and `predict`."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.shards.cropping import cropper
from embryo_dist.shards.frames import Moment, Rejection, Sample
from embryo_dist.shards.index import scan
from embryo_dist.shards.moments import moments
from embryo_dist.shards.roster import describe
from embryo_dist.shards.tiles import Mask, Tiler
from embryo_dist.terminal import track

__all__ = ["Cutter", "Rejection", "Sample", "read_samples"]

MOST_WORKERS = 32


def read_samples(source: SourceOptions, preprocessing: Preprocessing) -> Iterator[Sample | Rejection]:
    """For each embryo and each of `preprocessing.hpi`, the pixels that a build stores, or why there are none.

    An embryo with no row in `source.labels` is read all the same.
    """
    with scan(source, tiled=bool(preprocessing.tiling)) as index:
        imaged = index.embryos()
        known = describe(source, imaged)
        patients = imaged["patient"].to_dict() | dict(known.get("patient", {}))
        cycles = dict(known.get("cycle", {}))
        embryos = set(imaged.index)
        cutter = Cutter.of(source, preprocessing, embryos)
        total = len(embryos) * max(len(preprocessing.hpi), 1)
        yield from index.unreadable
        for result in cutter.cut(track(moments(index, preprocessing, embryos), "reading", total)):
            if result is not None:
                owner = getattr(result, "slide", "") or result.embryo
                yield replace(result, patient=patients[owner], cycle=cycles.get(owner, ""))


@dataclass(frozen=True)
class Cutter:
    """Cuts samples on many threads, in order. Decoding, locating and resizing all release the GIL."""

    parts: Callable[[Moment], Iterable[Moment | Rejection]]
    cut_one: Callable[[Moment], Sample | Rejection]
    workers: int

    @classmethod
    def of(
        cls,
        source: SourceOptions,
        wanted: Preprocessing,
        embryos: Collection[str],
        masks: Mapping[str, Mask] | None = None,
    ) -> "Cutter":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        workers = source.workers or min(cores or 1, MOST_WORKERS)
        wanted = replace(wanted, bit_depth=source.bit_depth or wanted.bit_depth)
        if wanted.tiling:
            tiler = Tiler(wanted, wanted.tiling, masks or {})
            return cls(tiler.tiles, tiler, workers)
        return cls(lambda moment: [moment], cropper(source, wanted, embryos), workers)

    def cut(self, chosen: Iterable[Moment | Rejection]) -> Iterator[Sample | Rejection | None]:
        """What each moment gives, then None to mark its end."""
        pending: deque[Future[Sample | Rejection] | Rejection | None] = deque()

        def take() -> Sample | Rejection | None:
            first = pending.popleft()
            return first.result() if isinstance(first, Future) else first

        with ThreadPoolExecutor(self.workers) as pool:
            for moment in chosen:
                for part in self.parts(moment) if isinstance(moment, Moment) else [moment]:
                    pending.append(pool.submit(self.cut_one, part) if isinstance(part, Moment) else part)
                    while len(pending) > 8 * self.workers:
                        yield take()
                pending.append(None)
            while pending:
                yield take()
