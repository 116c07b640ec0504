"""Other people's WebDataset tars. Only images, plain arrays and JSON are ever decoded."""

import io
import itertools
import json
import re
import tarfile
from collections.abc import Iterator

import numpy as np

from embryo_dist.shards.frames import Frame, Unreadable
from embryo_dist.shards.sources import images
from embryo_dist.shards.sources.decoding import MAX_PIXELS, TooLarge, decode_bytes, recolour

SUFFIXES = (".tar",)
_MAX_NOTE_BYTES = 2**20
_NOTED = ("embryo", "patient", "label", "hpi", "focal")


def members(path: str) -> Iterator[tuple[str, int, dict[str, str]]]:
    """Each image's name, its header's offset, and what its key, `.json` and `.cls` say about it."""
    try:
        with tarfile.open(path, "r:") as tar:
            files = [member for member in tar if member.isfile()]
            with open(path, "rb") as raw:
                raw.seek(tar.offset)
                if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise Unreadable("the tar is cut off")
            for key, group in itertools.groupby(files, lambda member: re.sub(r"\.[^/]*$", "", member.name)):
                sample = list(group)
                fields = {"embryo": key.removeprefix("./")}
                for member in sample:
                    fields |= _note(tar, member)
                for member in sample:
                    if member.name.lower().endswith((*images.SUFFIXES, ".npy")):
                        yield member.name, member.offset_data - tarfile.BLOCKSIZE, fields
    except (tarfile.TarError, ValueError) as error:
        raise Unreadable(f"it is not a whole, uncompressed WebDataset tar ({error})") from None


def _note(tar: tarfile.TarFile, member: tarfile.TarInfo) -> dict[str, str]:
    wanted = member.name.endswith((".cls", ".json")) and member.size <= _MAX_NOTE_BYTES
    if not wanted or not (file := tar.extractfile(member)):
        return {}
    if member.name.endswith(".cls"):
        return {"label": file.read().decode().strip()}
    note = json.load(file)
    return {name: str(note[name]) for name in _NOTED if isinstance(note, dict) and note.get(name) is not None}


def read(frame: Frame, colour: bool) -> np.ndarray:
    with open(frame.path, "rb") as tar:
        tar.seek(frame.part)
        size = tarfile.TarInfo.frombuf(tar.read(tarfile.BLOCKSIZE), "utf-8", "replace").size
        if size > 6 * MAX_PIXELS:
            raise TooLarge
        data = tar.read(size)
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return decode_bytes(data, colour)
    try:
        pixels = np.load(io.BytesIO(data), allow_pickle=False).squeeze()
    except (ValueError, EOFError, MemoryError):
        raise Unreadable("the array is damaged or holds objects") from None
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise Unreadable(f"an array of shape {pixels.shape} is neither a grey nor an RGB image")
    return recolour(pixels, colour)
