"""EmbryoScope databases: SQLite, one a slide."""

import io
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.sources.decoding import decode

SUFFIXES = (".pdb",)


@contextmanager
def _opened(path: str) -> Iterator[sqlite3.Connection]:
    try:
        # Immutable: no lock or journal appears beside the clinic's file.
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            yield database
    except (sqlite3.Error, ValueError, TypeError) as error:
        raise Unreadable(f"it is not a whole EmbryoScope database ({error})") from None


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    slide = named.slide or Path(named.path).stem
    with _opened(named.path) as database:
        fertilised = _fertilisation(database)
        rows = database.execute("SELECT rowid, Well, Run, Focal, Time FROM IMAGES").fetchall()
        for row, well, run, focal, day in rows:
            hpi = round((_days(day) - fertilised) * 24, 4) if fertilised and day else None
            yield Frame(f"{slide}_{well}", named.path, row, float(focal), int(run), hpi, named.patient, slide)


def _fertilisation(database: sqlite3.Connection) -> float | None:
    rows = database.execute("SELECT Val FROM GENERAL WHERE lower(Par) = 'fertilization' AND Val != ''")
    days = {_days(value) for (value,) in rows}
    return days.pop() if len(days) == 1 else None


def _days(value: object) -> float:
    return float(str(value).replace(",", "."))


def read(frame: Frame, colour: bool) -> np.ndarray:
    with _opened(frame.path) as database:
        database.row_factory = sqlite3.Row
        found = database.execute("SELECT * FROM IMAGES WHERE rowid = ?", [frame.part]).fetchone()
        row = {name.lower(): value for name, value in dict(found).items()}
        return decode(io.BytesIO(row.get("image") or row.get("image_data") or b""), colour)
