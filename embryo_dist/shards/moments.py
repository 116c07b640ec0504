"""Choose the frames of each wanted time, before any is decoded."""

from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.errors import UserError
from embryo_dist.shards.frames import Frame, Moment, Rejection
from embryo_dist.shards.index import Index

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
    for embryo, frames in index.recordings():
        if embryo not in embryos:
            continue
        if timed and wanted.hpi:
            yield from _at_times(embryo, frames, planes, wanted)
        else:
            yield _stack(embryo, wanted.hpi[0] if wanted.hpi else None, frames, planes)


def _at_times(
    embryo: str, frames: list[Frame], planes: tuple[float, ...], wanted: Preprocessing
) -> Iterator[Moment | Rejection]:
    frames = sorted((frame for frame in frames if frame.hpi is not None), key=lambda frame: frame.hpi or 0)
    times, hours = np.array([frame.hpi for frame in frames]), np.array(wanted.hpi)
    for hour in wanted.hpi:
        if not frames:
            yield Rejection(embryo, hour, "no times", "none of its frames has a time")
            continue
        place = int(np.abs(times - hour).round(6).argmin())
        time, run = times[place], frames[place].run
        # A frame that is nearer to another wanted time is that time's alone.
        if abs(time - hour) > min(wanted.tolerance, np.abs(hours - time).min()) + _ROUNDING:
            yield Rejection(embryo, hour, "no frame near the time", f"the nearest is at {time:g} hpi")
            continue
        gaps = np.abs(times - time)
        near = [(gaps[at], frames[at]) for at in np.flatnonzero(gaps <= SAME_MOMENT + _ROUNDING)]
        near = [(gap, frame) for gap, frame in near if frame.run == run]
        least = {frame.focal: gap for gap, frame in sorted(near, key=lambda pair: -pair[0])}
        yield _stack(embryo, hour, [frame for gap, frame in near if gap == least[frame.focal]], planes)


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
