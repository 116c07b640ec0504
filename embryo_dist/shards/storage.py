"""Where shards are kept: a folder, or an object store behind a bounded local cache."""

import fcntl
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from embryo_dist.errors import UserError
from embryo_dist.files import atomic, cache_folder, file_sha256
from embryo_dist.shards.manifest import Shard

T = TypeVar("T")

CACHE_GIB = 20.0
IDLE_SECONDS = 600
"""A cached shard that was read more lately stays: two jobs must not evict each other in turn."""
RETRY_PAUSES = (0.5, 2.0, 8.0)


class Damaged(UserError):
    def __init__(self, name: str, how: str) -> None:
        super().__init__(f"{name} {how}: copy or build the shards again.")


@dataclass(frozen=True)
class Folder:
    location: str

    def read_bytes(self, name: str) -> bytes:
        return Path(self.location, name).read_bytes()

    def sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in Path(self.location).iterdir() if file.is_file()}

    def open(self, name: str) -> Any:
        return Path(self.location, name).open("rb")

    def read_into(self, shard: Shard, offsets: Sequence[int], outs: Sequence[np.ndarray]) -> None:
        """Fill each of `outs` from its offset."""
        _read_file(os.path.join(self.location, shard.name), shard, offsets, outs)


def _read_file(path: str | Path, shard: Shard, offsets: Sequence[int], outs: Sequence[np.ndarray]) -> None:
    tar = os.open(path, os.O_RDONLY)
    try:
        for offset, out in zip(offsets, outs, strict=True):
            if os.preadv(tar, [out.data], offset) != out.nbytes:
                raise Damaged(f"Shard {shard.name}", "is cut off")
    finally:
        os.close(tar)


@dataclass(frozen=True)
class ObjectStore:
    """Shards that fit in the cache are fetched once for all ranks; the rest are read a sample at a time.

    An epoch visits every shard in every batch, so evicting one of these shards for another would
    fetch a whole shard for each sample.
    """

    location: str
    own: frozenset[str] = frozenset()
    """The hashes of this set's shards."""

    def _try(self, request: Callable[[Any, str], T]) -> T:
        """`request(file system, folder)`, again after a pause if the store or the network fails."""
        import fsspec

        try:
            fs, folder = fsspec.core.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise UserError(f"{self.location} cannot be opened: {str(error).rstrip('.')}.") from None
        for pause in (0, *RETRY_PAUSES):
            time.sleep(pause)
            try:
                return request(fs, folder.rstrip("/"))
            except (FileNotFoundError, PermissionError):
                raise
            except Exception as error:  # Each store's client has its own.
                failure = error
        if isinstance(failure, UserError):
            raise failure
        cause = failure.args[-1] if failure.args else type(failure).__name__
        raise UserError(f"{self.location} cannot be read ({cause}): check access to it.")

    def read_bytes(self, name: str) -> bytes:
        return self._try(lambda fs, folder: fs.cat_file(f"{folder}/{name}"))

    def sizes(self) -> dict[str, int]:
        def listing(fs: Any, folder: str) -> dict[str, int]:
            fs.invalidate_cache(folder)
            return {file["name"].rpartition("/")[2]: file["size"] for file in fs.ls(folder, detail=True)}

        return self._try(listing)

    def open(self, name: str) -> Any:
        return self._try(lambda fs, folder: fs.open(f"{folder}/{name}", "rb"))

    def read_into(self, shard: Shard, offsets: Sequence[int], outs: Sequence[np.ndarray]) -> None:
        try:
            if cached := self._cached(shard):
                _read_file(cached, shard, offsets, outs)
                return
        except FileNotFoundError:  # Another job has just evicted it.
            pass

        def ranges(fs: Any, folder: str) -> None:
            paths, ends = [f"{folder}/{shard.name}"] * len(outs), [at + outs[0].nbytes for at in offsets]
            for data, out in zip(fs.cat_ranges(paths, list(offsets), ends), outs, strict=True):
                if isinstance(data, Exception):
                    raise data
                out[:] = np.frombuffer(data, np.uint8).reshape(out.shape)

        self._try(ranges)

    def _cached(self, shard: Shard) -> Path | None:
        """The checked local copy of `shard`, or None if there is no room for it."""
        cache, limit = cache_folder("shards"), _cache_limit()
        path = cache / f"{shard.sha256}.tar"
        with suppress(FileNotFoundError):
            os.utime(path)
            return path
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (cache / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists() and self._make_room(cache, limit - shard.bytes):
                self._try(lambda fs, folder: _download(fs, f"{folder}/{shard.name}", shard, path))
        return path if path.exists() else None

    def _make_room(self, cache: Path, allowed: float) -> bool:
        """Evict other sets' shards, longest unread first, if that brings the cache down to `allowed`."""
        for left_by_a_kill in cache.glob(".*.partial"):
            left_by_a_kill.unlink()
        held = {file: file.stat() for file in cache.glob(f"{'[0-9a-f]' * 64}.tar")}
        since = time.time() - IDLE_SECONDS
        idle = [file for file in held if file.stem not in self.own and held[file].st_mtime < since]
        used = sum(status.st_size for status in held.values())
        if used - sum(held[file].st_size for file in idle) > allowed:
            return False
        for file in sorted(idle, key=lambda file: held[file].st_mtime):
            if used > allowed:
                file.unlink()
                used -= held[file].st_size
        return True


def _cache_limit() -> float:
    """In bytes."""
    try:
        return float(os.environ.get("EMBRYO_DIST_CACHE_GIB", CACHE_GIB)) * 2**30
    except ValueError:
        raise UserError("EMBRYO_DIST_CACHE_GIB should be a plain number, such as 20.") from None


def _download(fs: Any, remote: str, shard: Shard, path: Path) -> None:
    with atomic(path) as scratch:
        fs.get_file(remote, str(scratch))
        if file_sha256(scratch) != shard.sha256:
            raise Damaged(f"Shard {shard.name}", "does not match its hash in the manifest")
