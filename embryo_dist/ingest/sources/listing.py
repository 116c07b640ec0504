"""Walk a source, and hand each file to the reader of its kind."""

import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame, Rejection, Unreadable
from embryo_dist.ingest.sources import nantes, tars
from embryo_dist.ingest.sources.decoding import TooLarge
from embryo_dist.ingest.sources.pattern import Pattern
from embryo_dist.shards.manifest import BUILD_RECORD

SOURCES = ("images", "tiffs", "videos", "embryoscope", "tars", "slides")
"""The modules of this package that each read one kind of file."""
_MODULES = [importlib.import_module(f"{__package__}.{name}") for name in SOURCES]
READERS = {suffix: module for module in _MODULES for suffix in module.SUFFIXES}

Matcher = Callable[[str], dict[str, str] | None]


def list_frames(source: SourceOptions, tiled: bool) -> Iterator[Frame | Rejection | str]:
    """Every frame; a rejection for a damaged file; the path of an image that the pattern leaves out."""
    if not source.images.exists():
        raise UserError(f"{source.images} does not exist: check --images.")
    match: Matcher | None = Pattern(source.pattern).match if source.pattern else None
    if not match and nantes.recognised(source.images):
        match = nantes.match
    for path in _files(str(source.images)):
        stem, dot, ending = path.rpartition("/")[2].rpartition(".")
        kind = READERS.get(dot + ending.lower())
        if kind is None:
            if path.lower().endswith(tars.COMPRESSED):
                yield Rejection(stem, None, "compressed tar", f"{Path(path).name}: decompress it")
            continue
        fields = match(path) if match and kind is not tars else {"embryo": stem}
        if fields is None:
            yield path
            continue
        named = _named(path, fields)
        try:
            if kind is tars:
                yield from _tar_frames(path, source.images, match)
            else:
                yield from [named] if tiled else kind.frames(named, source)
        except (Unreadable, OSError, ValueError) as error:
            yield unreadable(named.embryo or stem, None, path, error)


def _tar_frames(path: str, root: Path, match: Matcher | None) -> Iterator[Frame | str]:
    tar = os.path.splitext(os.path.relpath(path, root))[0]
    for member in tars.members(path):
        said = match(f"{path}/{member.name}") if match else {}
        if said is None:
            yield f"{path}/{member.name}"
            continue
        fields = member.note | said
        frame = _named(path, {"embryo": member.key} | fields, member.offset)
        yield frame if fields.keys() & {"embryo", "slide"} else frame._replace(slide=tar)


def read_frame(frame: Frame, colour: bool) -> np.ndarray:
    return READERS[os.path.splitext(frame.path)[1].lower()].read(frame, colour)


def unreadable(embryo: str, hpi: float | None, path: str, error: Exception) -> Rejection:
    reason = (
        f"too large: {error}".replace("it is ", "") if isinstance(error, TooLarge) else "unreadable image"
    )
    cause = error.strerror if isinstance(error, OSError) and error.strerror else error
    return Rejection(embryo, hpi, reason, f"{Path(path).name}: {cause}")


def _named(path: str, fields: dict[str, str], part: int = 0) -> Frame:
    slide = fields.get("slide", "")
    well = str(int(fields["well"])) if "well" in fields else ""
    name = fields.get("embryo") or well
    embryo = f"{slide}_{name}" if slide and name else slide or name
    focal = float(fields["focal"].replace(",", ".")) if "focal" in fields else 0.0
    run = int(fields["run"]) if "run" in fields else None
    hpi = float(fields["hpi"].replace(",", ".")) if "hpi" in fields else None
    return Frame(
        embryo, path, part, focal, run, hpi, fields.get("patient", ""), slide, fields.get("label", "")
    )


def _files(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Files at any depth, through links but not round them, without hidden ones or our own output."""
    if not os.path.isdir(path):
        yield path
        return
    real = os.path.realpath(path)
    if real in above or (above and os.path.exists(os.path.join(path, BUILD_RECORD))):
        return
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if not entry.path.isascii() and entry.path.encode(errors="replace").decode() != entry.path:
                raise UserError(f"The name {entry.path!a} is not in UTF-8: rename it.")
            yield from _files(entry.path, (*above, real)) if entry.is_dir() else [entry.path]
