"""Samples straight from an export, for `predict`: read and cut as `shards build` does it."""

from collections.abc import Iterator
from dataclasses import replace

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.crop.cutting import cut, make_cutter
from embryo_dist.ingest.crop.survey import fitted
from embryo_dist.ingest.frames import Rejection, Sample
from embryo_dist.ingest.labels.metadata import describe
from embryo_dist.ingest.sources.index import scan
from embryo_dist.ingest.sources.moments import moments
from embryo_dist.terminal import track


def read_samples(source: SourceOptions, preprocessing: Preprocessing) -> Iterator[Sample | Rejection]:
    """For each embryo and each of `preprocessing.hpi`, the pixels that a build stores, or why there are none.

    An embryo with no row in `source.labels` is read all the same.
    """
    with scan(source, tiled=bool(preprocessing.tiling)) as index:
        imaged = index.embryos()
        known = describe(source, imaged)
        patients = imaged["patient"].to_dict() | dict(known.get("patient", {}))
        cycles = dict(known.get("cycle", {}))
        embryos, rows = set(imaged.index), known.reindex(imaged.index, fill_value="").to_dict("index")
        cutter = fitted(make_cutter(source, preprocessing, embryos, {}), index, embryos, preprocessing)
        total = len(embryos) * max(len(preprocessing.hpi), 1)
        yield from index.unreadable
        chosen = track(moments(index, preprocessing, embryos), "reading", total)
        for result in cut(cutter, chosen, source.threads(), hashes=False):
            if result is not None:
                owner = getattr(result, "slide", "") or result.embryo
                result = replace(result, patient=patients[owner], cycle=cycles.get(owner, ""))
                yield replace(result, labels=rows[owner]) if isinstance(result, Sample) else result
