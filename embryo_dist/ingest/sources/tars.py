"""Other people's WebDataset tars. Only images, plain arrays and JSON are ever decoded."""

import io
import json
import posixpath
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.sources import images, tiffs
from embryo_dist.ingest.sources.decoding import MAX_PIXELS, TooLarge, decode, opened, recolour

SUFFIXES = (".tar",)
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_IMAGES = (*images.SUFFIXES, *tiffs.SUFFIXES, ".npy")
_READ = (*_IMAGES, ".cls", ".json")
_MAX_NOTE_BYTES = 2**20
_NOTED = ("embryo", "patient", "label", "hpi", "focal")
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
"""Such as the `._` file that macOS packs beside each of the user's."""

Note = dict[str, str]


class Member(NamedTuple):
    """An image in a tar."""

    name: str
    offset: int
    """Of its header."""
    key: str
    note: Note
    """What its `.json` and `.cls` say."""


def members(path: str) -> Iterator[Member]:
    """Each image with its notes, wherever in the tar those are."""
    offsets: dict[str, list[int]] = defaultdict(list)
    notes: dict[str, list[Note]] = defaultdict(list)
    try:
        for name, member, tar in _files(path):
            if name.lower().endswith(_IMAGES):
                offsets[name].append(member.offset_data - tarfile.BLOCKSIZE)
            elif member.size <= _MAX_NOTE_BYTES:
                notes[name].append(_note(name, tar.extractfile(member)))
    except (tarfile.TarError, ValueError) as error:
        raise Unreadable(f"it is not a whole, uncompressed WebDataset tar ({error})") from None

    noted = {_stem(name) for name in notes}
    sharing = Counter(map(_first_part, offsets))

    def key_of(name: str) -> str:
        """WebDataset's key ends at the first dot. In a packed folder, a dot may be part of an id."""
        first, stem = _first_part(name), _stem(name)
        return first if first in noted or (sharing[first] == 1 and stem not in noted) else stem

    image_keys = set(map(key_of, offsets))
    by_key = defaultdict(list)
    for name in sorted(notes, key=lambda name: name.lower().endswith(".cls")):
        by_key[_stem(name) if _stem(name) in image_keys else _first_part(name)].append(notes[name])
    for name, places in offsets.items():
        key = key_of(name)
        for number, offset in enumerate(places):
            # A name that recurs is another sample, with the next note. Else a later note is a correction.
            own = (each[number if len(each) == len(places) else -1] for each in by_key[key])
            note = {field: value for fields in own for field, value in fields.items()}
            yield Member(name, offset, f"{key}#{number + 1}" if number else key, note)


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _first_part(name: str) -> str:
    return re.sub(r"\.[^/]*$", "", name)


def _files(path: str) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """Each image's or note's name, the member with its bytes, and its archive: `cat` can join several."""
    with open(path, "rb") as raw:
        while True:
            with tarfile.open(fileobj=raw, mode="r:") as tar:
                listed = tar.getmembers()
                stored = {posixpath.normpath(member.name): member for member in listed if member.isfile()}
                for member in listed:
                    name = posixpath.normpath(member.name)
                    if member.isdir() or _HIDDEN.search(name) or not name.lower().endswith(_READ):
                        continue
                    # tar stores a file once, and its other names as links.
                    folder = posixpath.dirname(name) if member.issym() else ""
                    target = posixpath.normpath(posixpath.join(folder, member.linkname))
                    if not member.isfile() and target not in stored:
                        raise Unreadable(f"{name} is a link to a file that the tar does not hold")
                    yield name, member if member.isfile() else stored[target], tar
            raw.seek(tar.offset)
            if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise Unreadable("the tar is cut off")
            while (block := raw.read(tarfile.BLOCKSIZE)) and not any(block):
                pass
            if not block:
                return
            raw.seek(-len(block), io.SEEK_CUR)


def _note(name: str, file: IO[bytes] | None) -> Note:
    assert file
    if name.lower().endswith(".cls"):
        return {"label": file.read().decode("utf-8-sig").strip()}
    note = json.load(file)
    return {key: str(note[key]) for key in _NOTED if isinstance(note, dict) and note.get(key) is not None}


def read(frame: Frame, colour: bool) -> np.ndarray:
    with open(frame.path, "rb") as tar:
        tar.seek(frame.part)
        size = tarfile.TarInfo.frombuf(tar.read(tarfile.BLOCKSIZE), "utf-8", "replace").size
        if size > 6 * MAX_PIXELS:
            raise TooLarge
        data = tar.read(size)
    if data.startswith((b"II", b"MM")):
        with opened(io.BytesIO(data)) as tiff:
            if getattr(tiff, "is_animated", False):
                raise Unreadable("a TIFF of several pages is not read within a tar: unpack it")
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return decode(io.BytesIO(data), colour)
    try:
        pixels = np.load(io.BytesIO(data), allow_pickle=False).squeeze()
    except (ValueError, EOFError, MemoryError):
        raise Unreadable("the array is damaged or holds objects") from None
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,)):
        raise Unreadable(f"an array of shape {pixels.shape} is neither a grey nor an RGB image")
    return recolour(pixels, colour)
