"""Samples wait here between being cut and being packed, so that a killed build carries on."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Rejection, Sample
from embryo_dist.shards.manifest import REJECTED_COLUMNS
from embryo_dist.shards.reading import Pixels

MOMENTS_A_COMMIT = 128
_SAMPLE = [
    field.name for field in fields(Sample) if field.name not in ("pixels", "patient", "cycle", "labels")
]
NUMERIC = ("hpi", "x", "y", "frame_hpi", "confidence")


@dataclass(frozen=True)
class Staging:
    database: sqlite3.Connection

    def done(self) -> int:
        """How many moments are here in full."""
        return self.database.execute("PRAGMA user_version").fetchone()[0]

    def fill(self, results: Iterable[Sample | Rejection | None]) -> None:
        """Keep what `cut` yields."""
        done, unsaved = self.done(), 0
        for result in results:
            if result is not None:
                self._add(result)
                unsaved += 1
                continue
            done += 1
            if unsaved >= MOMENTS_A_COMMIT:
                self._commit(done)
                unsaved = 0
        self._commit(done)

    def _commit(self, done: int) -> None:
        self.database.execute(f"PRAGMA user_version = {done}")  # Part of the open transaction.
        self.database.commit()

    def _add(self, result: Sample | Rejection) -> None:
        pixels, stored = result.pixels, None
        if pixels is not None:
            stored = self.database.execute("INSERT INTO pixels VALUES (?)", [pixels.tobytes()]).lastrowid
        if isinstance(result, Sample):
            first, *others = np.moveaxis(result.pixels, 2, 0)
            grey = all(np.array_equal(first, other) for other in others)
            table, row = "samples", [*(getattr(result, name) for name in _SAMPLE), grey, stored]
        else:
            table, row = "rejections", [*(getattr(result, name) for name in REJECTED_COLUMNS), stored]
        self.database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    def table(self, name: str) -> pd.DataFrame:
        """The `samples` or `rejections`; `stored` is where their pixels are."""
        chunks = pd.read_sql(f"SELECT * FROM {name}", self.database, chunksize=4096)
        numbers = (chunk.astype({name: float for name in NUMERIC if name in chunk}) for chunk in chunks)
        return pd.concat(numbers, ignore_index=True)

    def pixels(self, stored: int, size: int) -> Pixels:
        (data,) = self.database.execute("SELECT data FROM pixels WHERE rowid = ?", [int(stored)]).fetchone()
        return np.frombuffer(data, np.uint8).reshape(size, size, -1)


@contextmanager
def open_staging(folder: Path, key: str) -> Iterator[Staging]:
    """The samples that were staged in `folder` under this `key`. Any others are deleted."""
    path = folder / f".staging-{key}"
    if not path.exists():
        remove_staging(folder)
    try:
        # The folder is already locked, and SQLite's own locks fail on some network file systems.
        with closing(sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)) as database:
            database.executescript(f"""
                PRAGMA page_size = 16384;
                CREATE TABLE IF NOT EXISTS samples ({", ".join(_SAMPLE)}, grey, stored);
                CREATE TABLE IF NOT EXISTS rejections ({", ".join(REJECTED_COLUMNS)}, stored);
                CREATE TABLE IF NOT EXISTS pixels (data);
            """)
            yield Staging(database)
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} cannot be written ({error}): free some space, or delete it.") from None


def remove_staging(folder: Path) -> None:
    """With SQLite's journals. Up to 0.3.0 the file was called .spool."""
    for pattern in (f".staging-{'[0-9a-f]' * 16}*", ".spool", ".spool-journal"):
        for path in folder.glob(pattern):
            path.unlink()
