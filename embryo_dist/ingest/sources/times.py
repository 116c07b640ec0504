"""Give numbered frames their hours, from a table or from a start and an interval."""

import functools
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.sheets import BLANKS, EMBRYO, SLIDE, WELL, read_sheet
from embryo_dist.ingest.sources import nantes
from embryo_dist.shards.identifiers import loose

_HEADINGS = {
    "embryo": EMBRYO,
    "slide": SLIDE,
    "well": WELL,
    "run": ("run", "run number", "frame index", "frame", "frame number", "index"),
    "hpi": ("hpi", "hours", "time (h)", "time (hours)", "time"),
    "start": ("start", "start hpi"),
}
_START = -1
"""The run under which a start time is kept."""
LATEST = 1000
"""No embryo is filmed for this many hours: such a table is in another unit."""


def set_times(database: sqlite3.Connection, source: SourceOptions) -> None:
    """Fill in `hpi` in the table `frames`. What the user gives overrides what a file says."""
    from_nantes = not source.interval and nantes.recognised(source.images)
    table = source.times or (nantes.times(source.images) if from_nantes else None)
    if not table and not source.interval:
        return
    database.execute("CREATE TABLE times (owner, run, hpi, PRIMARY KEY (owner, run)) WITHOUT ROWID")
    for path, embryo in _tables(database, table):
        for line, owner, run, hpi in _rows(path, embryo, source):
            database.execute("INSERT OR IGNORE INTO times VALUES (?, ?, ?)", (owner, run, hpi))
            (kept,) = database.execute(
                "SELECT hpi FROM times WHERE owner = ? AND run = ?", (owner, run)
            ).fetchone()
            if kept != hpi:
                raise UserError(
                    f"Row {line} of {path} gives a frame a second time ({hpi:g} after {kept:g}): "
                    "delete one, or add the column `embryo` or `slide` that tells them apart."
                )
    database.create_function("loose", 1, functools.lru_cache(1024)(loose), deterministic=True)

    def listed(run: str) -> str:
        if not table:
            return "NULL"
        owners = ("loose(frames.embryo)", "loose(frames.slide)", "''")
        return ", ".join(f"(SELECT hpi FROM times WHERE owner = {owner} AND run = {run})" for owner in owners)

    spaced = f"round(coalesce({listed(str(_START))}, :start) + (run - :first) * :hours, 4)"
    # Exports number their frames from 1, or else from 0.
    (first,) = database.execute("SELECT min(min(run), 1) FROM frames").fetchone()
    database.execute(
        f"UPDATE frames SET hpi = coalesce({listed('frames.run')}, {spaced}, hpi)",
        {"start": source.start, "hours": source.interval and source.interval / 60, "first": first},
    )


def _tables(database: sqlite3.Connection, table: Path | None) -> list[tuple[Path, str]]:
    if table is None or "{embryo}" not in str(table):
        return [(table, "")] if table else []
    embryos = [embryo for (embryo,) in database.execute("SELECT DISTINCT embryo FROM frames")]
    paths = [(Path(str(table).replace("{embryo}", embryo)), embryo) for embryo in embryos]
    if not (found := [(path, embryo) for path, embryo in paths if path.is_file()]):
        raise UserError(f"No embryo has a time table, such as {paths[0][0]}: check --times.")
    return found


def _rows(path: Path, embryo: str, source: SourceOptions) -> Iterator[tuple[int, str, float, float]]:
    sheet = read_sheet(path, _HEADINGS, ["hpi", "start"])
    column = "hpi" if {"run", "hpi"} <= set(sheet.columns) else "start"
    if column not in sheet.columns:
        raise UserError(f"{path} does not say which frame each time belongs to: add a column `run`.")
    if column == "start" and not source.interval:
        raise UserError(f"{path} gives start times: give the minutes between frames with --interval.")
    for line, row in sheet.rows:
        if row[column].lower() in BLANKS:
            continue
        in_well = "_".join(row[name] for name in ("slide", "well") if name in row)
        hpi = sheet.number(line, row, column)
        if abs(hpi) >= LATEST:
            raise UserError(
                f"Row {line} of {path} has the time {row[column]}: give hours after insemination."
            )
        run = sheet.number(line, row, "run") if column == "hpi" else _START
        if run % 1:
            raise UserError(f"Row {line} of {path} has the run {row['run']}: write it in digits alone.")
        yield line, loose(embryo or row.get("embryo") or in_well), run, hpi
