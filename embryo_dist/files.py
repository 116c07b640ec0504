"""Output files: each appears whole or not at all, and one process at a time writes a folder."""

import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from embryo_dist.errors import UserError


def cache_folder(name: str = "") -> Path:
    """The folder `name` in the user's cache, or the cache itself. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "embryo-dist")
    return Path(os.environ.get("EMBRYO_DIST_CACHE") or default, name)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_folder(folder: Path) -> None:
    """Make sure of a folder that we can write in."""
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    if not existing.is_dir():
        raise UserError(f"{existing} is a file, and a folder is needed there: choose another --out.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"You cannot write in {existing}: choose another --out, or change its permissions.")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, flushed to disk, if the block ends well."""
    make_folder(path.parent)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` for this process. The kernel lets go however the process ends."""
    make_folder(folder)
    with (folder / ".lock").open("a+") as lock:
        try:
            _take(lock)
        except BlockingIOError:
            raise UserError(
                f"Another job is using {folder}: wait for it to end, or choose another --out."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UserError(
                f"The file system of {folder} has no flock, which keeps two jobs out of one folder: "
                "choose an --out on another, or have it mounted with locks (on Lustre, `-o flock`)."
            ) from None
        yield


def _take(lock: IO[str]) -> None:
    """Wait for whoever is only looking, as `is_locked` does with a shared lock, but not for another job."""
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_UN)
        time.sleep(0.01)


def is_locked(folder: Path) -> bool:
    """Whether a job holds `folder`. This writes nothing."""
    try:
        with (folder / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
