"""Choose the frames of each wanted time, before any is decoded."""

from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame, Moment, Rejection
from embryo_dist.ingest.sources.index import Index

SAME_MOMENT = 0.1
"""The hours within which the planes of one stack are taken."""
_ROUNDING = 1e-6


def moments(index: Index, wanted: Preprocessing, embryos: Container[str]) -> Iterator[Moment | Rejection]:
    """One moment or rejection for each of `embryos` and each wanted time."""
    timed = index.has("hpi")
    if not timed and wanted.hpi and index.has("run"):
        raise UserError("The frames are numbered but have no times: give --times, or --start and --interval.")
    if not timed and len(wanted.hpi) > 1:
        raise UserError("The frames have no times to choose from: put {hpi} or {run} in --pattern.")
    planes = wanted.planes or (0.0,)
    centre, _ = index.central_planes()
    for embryo in filter(embryos.__contains__, index.names()):
        for hour in wanted.hpi or (None,):
            frames = _at(index, embryo, hour, wanted) if timed and hour is not None else index.frames(embryo)
            if isinstance(frames, Rejection):
                yield frames
                continue
            found = _stack(embryo, hour, frames, planes)
            if isinstance(found, Moment) and wanted.crop == "detect":
                found = _with_guide(found, frames, centre)
            yield found


def _at(index: Index, embryo: str, hour: float, wanted: Preprocessing) -> list[Frame] | Rejection:
    """Every plane of the moment nearest to `hour`."""
    time = index.nearest_time(embryo, hour)
    if time is None:
        return Rejection(embryo, hour, "no times", "none of its frames has a time")
    # A frame that is nearer to another wanted time is that time's alone.
    if abs(time - hour) > min(wanted.tolerance, *(abs(time - other) for other in wanted.hpi)) + _ROUNDING:
        return Rejection(embryo, hour, "no frame near the time", f"the nearest is at {time:g} hpi")

    def gap(frame: Frame) -> float:
        return abs((frame.hpi or 0) - time)

    reach = SAME_MOMENT + _ROUNDING
    near = sorted(index.frames(embryo, (time - reach, time + reach)), key=gap)
    near = [frame for frame in near if frame.run == near[0].run]
    least = {frame.focal: gap(frame) for frame in reversed(near)}
    return [frame for frame in near if gap(frame) == least[frame.focal]]


def _stack(
    embryo: str, hpi: float | None, frames: list[Frame], planes: tuple[float, ...]
) -> Moment | Rejection:
    stack = []
    for plane in planes:
        found = [frame for frame in frames if frame.focal == plane]
        if not found:
            held = ", ".join(f"{focal:g}" for focal in sorted({frame.focal for frame in frames}))
            return Rejection(embryo, hpi, f"missing focal plane {plane:g}", f"it has {held}")
        if len(found) > 1:
            first, second = ("/".join(Path(frame.path).parts[-2:]) for frame in found[:2])
            detail = f"{first} and {second}; tell them apart with {{focal}}, {{hpi}} or {{run}} in --pattern"
            return Rejection(embryo, hpi, "several images for one frame", detail)
        stack += found
    return Moment(embryo, hpi, tuple(stack))


def _with_guide(moment: Moment, frames: list[Frame], centre: float) -> Moment:
    """An embryo is found best in the most central plane there is, whichever planes are stored."""
    middle = moment.frames[len(moment.frames) // 2]
    guide = min(middle, *frames, key=lambda frame: abs(frame.focal - centre))
    return moment if guide is middle else replace(moment, guide=guide)
