"""Every frame of a source, kept in a scratch database so that memory does not grow with the export."""

import itertools
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame, Rejection
from embryo_dist.ingest.sources.listing import list_frames
from embryo_dist.ingest.sources.times import set_times
from embryo_dist.terminal import SECONDS_BETWEEN_LINES, say

_FIELDS = ", ".join(Frame._fields)
SHORTEST_FILM = 2.0
"""Frames that lie within fewer hours may be several embryos at one time."""


@dataclass(frozen=True)
class Index:
    database: sqlite3.Connection
    unreadable: list[Rejection]

    def embryos(self) -> pd.DataFrame:
        """What the paths say of each embryo: `patient`, `label` unless it `changes`, and its `name`.

        The name is its id before any label was put in front.
        """
        query = """SELECT embryo, max(patient) AS patient, max(label) AS label, name,
            count(DISTINCT nullif(label, '')) > 1 AS changes FROM frames GROUP BY embryo"""
        return pd.read_sql(query, self.database, index_col="embryo")

    def names(self) -> Iterator[str]:
        return (name for (name,) in self.database.execute("SELECT DISTINCT embryo FROM frames ORDER BY 1"))

    def frames(self, embryo: str, hours: tuple[float, float] | None = None) -> list[Frame]:
        """An embryo's frames, or those between two times, in an order that no file system decides."""
        between = "AND hpi BETWEEN ? AND ?" if hours else ""
        query = f"SELECT {_FIELDS} FROM frames WHERE embryo = ? {between} ORDER BY hpi, path, part"
        return list(map(Frame._make, self.database.execute(query, (embryo, *(hours or ())))))

    def nearest_time(self, embryo: str, hour: float) -> float | None:
        """The time of the embryo's frame nearest to `hour`; of two as near, the earlier."""
        query = """SELECT max(hpi) FROM frames WHERE embryo = :embryo AND hpi <= :hour
            UNION ALL SELECT min(hpi) FROM frames WHERE embryo = :embryo AND hpi >= :hour"""
        rows = self.database.execute(query, {"embryo": embryo, "hour": hour})
        times: list[float] = [hpi for (hpi,) in rows if hpi is not None]
        return min(times, key=lambda hpi: round(abs(hpi - hour), 6), default=None)

    @cached_property
    def planes(self) -> dict[float, int]:
        """How many embryos have each focal plane."""
        query = "SELECT focal, count(DISTINCT embryo) FROM frames GROUP BY focal ORDER BY focal"
        return dict(self.database.execute(query))

    def central_planes(self) -> tuple[float, tuple[float, ...]]:
        """The central focal plane, and the stack of it and its neighbours."""
        held = self.planes
        # A few embryos with odd planes must not decide for all the rest.
        usual = [plane for plane, count in held.items() if 4 * count >= max(held.values())]
        middle = usual.index(0) if 0 in usual[1:-1] else len(usual) // 2
        return usual[middle], tuple(usual[max(middle - 1, 0) : middle + 2])

    def has(self, field: str) -> bool:
        return bool(self.database.execute(f"SELECT 1 FROM frames WHERE {field} IS NOT NULL").fetchone())

    def unmatched(self) -> Iterator[str]:
        """The images that the pattern leaves out."""
        return (path for (path,) in self.database.execute("SELECT path FROM unmatched ORDER BY path"))


@contextmanager
def scan(source: SourceOptions, tiled: bool) -> Iterator[Index]:
    with closing(sqlite3.connect("")) as database:
        index = Index(database, [])
        database.execute(f"CREATE TABLE frames ({_FIELDS}, name)")
        database.execute("CREATE TABLE unmatched (path)")
        insert = f"INSERT INTO frames ({_FIELDS}) VALUES ({', '.join('?' * len(Frame._fields))})"
        database.executemany(insert, _frames_alone(list_frames(source, tiled), index))
        index.unreadable.sort(key=lambda rejection: rejection.detail)
        if not index.has("embryo"):
            raise UserError(_why_empty(index, source))
        _qualify(database, "slide", "tar")  # A real slide is already part of the id.
        _qualify(database, "patient", "patient")
        database.execute("UPDATE frames SET name = embryo")
        if not _labels_follow_time(database):
            _qualify(database, "label", "label")
        set_times(database, source)
        database.execute("CREATE INDEX by_embryo ON frames (embryo, hpi)")
        if unmatched := database.execute("SELECT count(*) FROM unmatched").fetchone()[0]:
            say(f"{unmatched:,} image files do not match the pattern and are left out.")
        yield index


def _frames_alone(listed: Iterable[Frame | Rejection | str], index: Index) -> Iterator[Frame]:
    """Whatever is not a frame is put aside in `index`."""
    last_line = time.monotonic()
    for count, found in enumerate(listed, 1):
        if isinstance(found, Frame):
            yield found
        elif isinstance(found, Rejection):
            index.unreadable.append(found)
        else:
            index.database.execute("INSERT INTO unmatched VALUES (?)", [found])
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"listed {count:,} frames so far")


def _qualify(database: sqlite3.Connection, field: str, noun: str) -> None:
    """Where numbering starts again in each tar, patient or class, that becomes part of the id."""
    query = f"SELECT 1 FROM frames WHERE {field} != '' GROUP BY embryo HAVING min({field}) != max({field})"
    if database.execute(query).fetchone():
        database.execute(f"UPDATE frames SET embryo = {field} || '_' || embryo WHERE {field} != ''")
        say(f"The same embryo name appears under more than one {noun}, so ids are {noun.upper()}_EMBRYO.")


def _labels_follow_time(database: sqlite3.Connection) -> bool:
    """Whether each name with several labels is one embryo, whose label changes as it develops."""
    spans = """SELECT embryo, min(coalesce(run, hpi)) AS first, max(coalesce(run, hpi)) AS last,
        min(hpi) AS earliest, max(hpi) AS latest FROM frames WHERE label != '' GROUP BY embryo, label"""
    query = f"""SELECT 1 FROM (
            SELECT *, first > lag(last) OVER (PARTITION BY embryo ORDER BY first) AS follows FROM ({spans})
        ) GROUP BY embryo
        HAVING count(*) > 1 AND (total(follows) < count(*) - 1 OR max(latest) - min(earliest) <= ?)"""
    return not database.execute(query, [SHORTEST_FILM]).fetchone()


def _why_empty(index: Index, source: SourceOptions) -> str:
    if index.unreadable:
        return f"Nothing in {source.images} can be read ({index.unreadable[0].detail}): export it again."
    if paths := [
        path.removeprefix(f"{source.images.parent}/") for path in itertools.islice(index.unmatched(), 3)
    ]:
        wanted = f"The pattern {source.pattern}" if source.pattern else "The Nantes layout"
        return f"{wanted} matches no image: write a --pattern for paths such as {', '.join(paths)}."
    return f"{source.images} holds no image, video, .pdb, uncompressed .tar or slide: check --images."
