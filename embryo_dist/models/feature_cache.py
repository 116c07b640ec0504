"""Features on disk, by encoder and shards, so that a frozen encoder sees each sample once.

Only the main rank reads and writes the cache, so ranks agree whatever their nodes hold. A file is a zip
of some samples' features, whose checksums show damage. It is never changed, so jobs can share the folder.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor
from zlib_ng import zlib_ng

from embryo_dist import __version__
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.files import atomic, cache_folder
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.features import features_by_view, samples_at_once
from embryo_dist.shards.reading import Pixels, Shards
from embryo_dist.terminal import Progress

Rows = NDArray[np.int64]

LIMIT_VARIABLE = "EMBRYO_DIST_FEATURE_CACHE_GIB"
LIMIT_GIB = 4.0
BATCHES_IN_A_CHUNK, MOST_ROWS_IN_A_CHUNK = 32, 16384
ROWS_IN_A_FILE = 4096
VIEWS = ("plain", "symmetric")
IDLE_SECONDS = 60.0
"""Another job that is computing the same features is waited for, until it has been idle for this long."""
POLL_SECONDS = 0.2


def cached_features(
    encoder: Encoder, shards: Shards, rows: Rows, world: World, *, symmetric: bool, show_progress: bool = True
) -> Tensor:
    """As `features`, in fp32, computing only the rows that the cache lacks. Every rank must call it."""
    compute = partial(
        features_by_view, encoder, world=world, symmetric=symmetric, show_progress=show_progress
    )
    # In training mode, BatchNorm makes a sample's features depend on its batch.
    if any(module.training for module in encoder.modules()) or not world.broadcast(_limit()):
        return compute(shards.read, rows)[:, -1].contiguous()
    distinct, order = np.unique(rows, return_inverse=True)
    found = torch.empty(len(distinct), encoder.width)
    lookup = _Lookup(encoder, shards, distinct, VIEWS[symmetric], found) if world.is_main else None

    with ExitStack() as held:
        while world.broadcast(lookup and lookup.should_wait(held, world)):
            time.sleep(POLL_SECONDS)
            world.watchdog.beat()
        missing = np.flatnonzero(world.broadcast(lookup.missing if lookup else np.empty(0, bool)))
        found = world.broadcast(found)
        if len(missing):
            computed = compute(lookup.read_pixels if lookup else shards.read, distinct[missing])
            found[missing] = computed[:, -1]
            if lookup:
                lookup.store(missing, computed)
    return found[order]


def cached_chunks(
    encoder: Encoder, shards: Shards, rows: Rows, world: World, *, symmetric: bool
) -> Iterator[Tensor]:
    """`cached_features` a chunk at a time, so that memory stays small and a signal loses little."""
    batch = samples_at_once(world.device, encoder.size, 8 if symmetric else 1)
    size = min(BATCHES_IN_A_CHUNK * batch * world.size, MOST_ROWS_IN_A_CHUNK)
    with Progress("embedding", len(rows)) as progress:
        for chunk in np.split(rows, range(size, len(rows), size)):
            if world.any_rank(world.stop.is_set())[0]:
                raise Interrupted("Stopped: the same command carries on from what is in the feature cache.")
            yield cached_features(encoder, shards, chunk, world, symmetric=symmetric, show_progress=False)
            progress.advance(len(chunk))


class _Lookup:
    """Fills `found` with one view's features of `rows`. Trouble with the cache counts as a miss."""

    def __init__(self, encoder: Encoder, shards: Shards, rows: Rows, view: str, found: Tensor) -> None:
        self.shards, self.view, self.found = shards, view, found.numpy()
        self.folder, self.key = cache_folder("features"), _key(encoder, shards)
        # A GPU is not to wait for a CPU.
        self.lock_file = self.folder / f"{self.key}-{encoder.mean.device.type}.lock"
        # A sample is known by its place in the tars, which holds however `shards.samples` is filtered.
        places = shards.samples[["shard", "offset"]].iloc[rows]
        self.ids = pd.util.hash_pandas_object(places, index=False).to_numpy()
        self.missing = np.ones(len(rows), bool)
        self._opened: set[Path] = set()

    def should_wait(self, held: ExitStack, world: World) -> bool:
        """Take what the cache has. If more is needed, hold the lock, unless another job is at work."""
        busy = False
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                held.enter_context(_locked(self.lock_file))
            except BlockingIOError:
                busy = time.time() - self.lock_file.stat().st_mtime < IDLE_SECONDS
        with suppress(OSError):
            for file in sorted(set(self.folder.glob(f"{self.key}-*.zip")) - self._opened):  # Oldest first.
                self._opened.add(file)
                self._load(file)
                world.watchdog.beat()
        return busy and bool(self.missing.any()) and not world.stop.is_set()

    def _load(self, file: Path) -> None:
        # A damaged zip raises errors of many kinds. It is never touched again, so it is the first to go.
        with suppress(Exception), ZipFile(file) as archive:
            places = pd.Index(np.frombuffer(archive.read("ids"), np.uint64)).get_indexer(self.ids)
            if (useful := self.missing & (places >= 0)).any():
                stored = np.frombuffer(archive.read(f"{self.key}/{self.view}"), self.found.dtype)
                self.found[useful] = stored.reshape(-1, self.found.shape[1])[places[useful]]
                self.missing &= ~useful
                os.utime(file)

    def read_pixels(self, rows: Rows) -> Pixels:
        """`Shards.read`, showing the jobs that wait that this one is at work."""
        with suppress(OSError):
            os.utime(self.lock_file)
        return self.shards.read(rows)

    def store(self, places: Rows, computed: Tensor) -> None:
        """Add `computed` [places, views, width], up to half of the cache, lest it evict itself."""
        room = _limit() // (2 * computed[0].nbytes)
        with suppress(OSError, UserError):
            for start in range(0, min(len(places), room), ROWS_IN_A_FILE):
                part = slice(start, min(start + ROWS_IN_A_FILE, room))
                with atomic(self.folder / f"{self.key}-{time.time_ns()}-{os.getpid()}.zip") as scratch:
                    scratch.touch(0o600)
                    with ZipFile(scratch, "w") as archive:
                        archive.writestr("ids", self.ids[places[part]].tobytes())
                        for view, values in zip(VIEWS, computed[part].unbind(1), strict=False):
                            archive.writestr(f"{self.key}/{view}", values.numpy().tobytes())
        with suppress(OSError):
            _evict(self.folder)


def _key(encoder: Encoder, shards: Shards) -> str:
    """A hash of all that decides a sample's features, beyond rounding."""
    # The weights are read at every call, as nothing else shows that a fused optimiser has changed them.
    weights = [
        (name, tensor.shape, tensor.dtype, zlib_ng.crc32(tensor.detach().flatten().cpu().numpy().data))
        for name, tensor in chain(encoder.named_parameters(), encoder.named_buffers())
    ]
    network = encoder.backbone, encoder.architecture, encoder.size, repr(encoder), weights
    pixels = shards.fingerprint, shards.manifest.preprocessing  # The latter tells of converted channels.
    code = __version__, torch.__version__, timm.__version__
    precision = torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision
    return hashlib.sha256(repr((network, pixels, code, precision)).encode()).hexdigest()[:32]


def _limit() -> int:
    """In bytes."""
    try:
        return max(int(float(os.environ.get(LIMIT_VARIABLE, LIMIT_GIB)) * 2**30), 0)
    except (ValueError, OverflowError):
        raise UserError(f"{LIMIT_VARIABLE} should be a plain number, or 0 for no cache.") from None


def _evict(folder: Path) -> None:
    """Delete the files that were used longest ago, until the rest are within the limit."""
    files = {file: file.stat() for file in folder.glob("*.zip*")}  # With any that a kill left half-written.
    excess = sum(status.st_size for status in files.values()) - _limit()
    for file in sorted(files, key=lambda file: files[file].st_mtime_ns):
        if excess > 0:
            file.unlink(missing_ok=True)
            excess -= files[file].st_size


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Raises BlockingIOError if another job holds `file`. Should two both get it, they only repeat work."""
    with file.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()
