"""Tables as people save them: CSV with any usual separator, or Excel, with whatever is above the header."""

import csv
import datetime
import io
import itertools
import math
import re
import unicodedata
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.numerals import plain

MAX_BYTES = 200 * 10**6
MAX_COLUMNS = 1000
HEADER_WITHIN = 50
_LONGEST_LINE = 2**20
_MERGE = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
BLANKS = frozenset({"", "na", "n/a", "n.a.", "#n/a", "nd", "n/d", "n.d.", "nan", "null", "?"})
BLANKS |= {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}

Headings = Mapping[str, Sequence[str]]
"""For each column that we know, the headings that it goes by, likeliest first."""
CellRows = Iterator[list[str]]

EMBRYO = (
    "embryo",
    "embryo id",
    "embryo name",
    "video name",
    "video",
    "image id",
    "image",
    "file name",
    "file",
)
SLIDE = ("slide", "slide id")
WELL = ("well", "well id", "well number")


class _Misquoted(UserError):
    pass


class _Header(NamedTuple):
    fit: tuple[int, int]
    line: int
    columns: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: list[str]
    """In lower case, those that we know under our name for them."""
    rows: Iterator[tuple[int, dict[str, str]]]
    """Each row that is not empty, with its number as a spreadsheet shows it."""

    def number(self, line: int, row: dict[str, str], column: str) -> float:
        text = row[column].lower().replace("\N{MINUS SIGN}", "-").removesuffix("h").strip()
        with suppress(ValueError):
            if math.isfinite(value := float(plain(text))):
                return value
        raise UserError(f"Row {line} of {self.path} has {row[column]!r} for {column}: write a plain number.")


def read_sheet(
    path: Path,
    headings: Headings,
    needs: Sequence[str],
    sheet: str | None = None,
    is_id: Callable[[str], bool] | None = None,
) -> Sheet:
    """The table whose header has one of the columns in `needs`, or else lies above a cell that `is_id`."""
    if not path.is_file():
        raise UserError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}: name a CSV or .xlsx file."
        )
    is_excel = zipfile.is_zipfile(path)
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is in a format that cannot be read: save it as .xlsx or CSV.")
    _check_size(path, path.stat().st_size)
    readings = _excel(path, sheet) if is_excel else {mark: partial(_csv, path, mark) for mark in ",;\t|"}
    found = {name: _find_header(path, rows(), headings, needs) for name, rows in readings.items()}
    if is_id and not any(found.values()):
        found = {name: _header_above(rows(), headings, is_id) for name, rows in readings.items()}
    headers = {name: header for name, header in found.items() if header}
    if not headers:
        wanted = " or ".join(f"`{headings[name][0]}`" for name in needs)
        raise UserError(f"{path} has no header with a column {wanted}: add one, or rename the column.")
    if is_excel and len(headers) > 1:
        raise UserError(
            f"{path} has a table on several sheets ({', '.join(headers)}): choose one with --sheet."
        )
    name = max(headers, key=lambda name: headers[name].fit)
    _, line, columns = headers[name]
    named = list(filter(None, columns))
    if twice := [column for column in named if named.count(column) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}: rename or delete one.")
    return Sheet(path, named, _body(path, readings[name](), line, columns))


def _find_header(path: Path, rows: CellRows, headings: Headings, needs: Sequence[str]) -> _Header | None:
    """The first of the top rows that names the most columns, known ones above all."""
    candidates = []
    with suppress(_Misquoted):  # As a sound table seems under another separator.
        for line, cells in enumerate(itertools.islice(rows, HEADER_WITHIN), 1):
            if sum(map(bool, cells)) > MAX_COLUMNS:
                raise UserError(f"{path} has more than the limit of {MAX_COLUMNS} columns: delete some.")
            columns = _name_columns(cells, headings)
            if set(columns) & set(needs):
                fit = len(set(columns) & set(headings)), sum(map(bool, columns))
                candidates.append(_Header(fit, line, columns))
    return max(candidates, key=lambda header: header.fit, default=None)


def _header_above(rows: CellRows, headings: Headings, is_id: Callable[[str], bool]) -> _Header | None:
    """The fullest of the rows above the first that holds an id."""
    above: list[_Header] = []
    with suppress(_Misquoted):
        for line, cells in enumerate(itertools.islice(rows, HEADER_WITHIN), 1):
            if len(cells) > MAX_COLUMNS:
                break
            if any(map(is_id, filter(None, cells))):
                return max(above, key=lambda header: header.fit, default=None)
            if any(cells):
                above.append(_Header((0, sum(map(bool, cells))), line, _name_columns(cells, headings)))
    return None


def heading(text: str) -> str:
    return " ".join(text.lower().split())


def _squash(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _name_columns(cells: list[str], headings: Headings) -> list[str]:
    columns = [heading(cell) for cell in cells]
    squashed = [_squash(cell) for cell in cells]
    for name, spellings in headings.items():
        found = next((spelt for spelt in map(_squash, spellings) if spelt in squashed), None)
        for place in (place for place, cell in enumerate(squashed) if cell == found):
            columns[place], squashed[place] = name, ""
    return columns


def _body(
    path: Path, rows: CellRows, header: int, columns: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    heads = next(itertools.islice(rows, header - 1, None))
    for line, cells in enumerate(rows, header + 1):
        if not any(cells) or cells == heads or cells[0].lower() in ("total", "totals"):
            continue
        if cells[0].startswith("# ") and not any(cells[1:]):
            continue
        if any(cells[len(columns) :]):
            raise UserError(
                f"Row {line} of {path} has more cells than the header: "
                "quote any value that holds the separator."
            )
        yield line, {name: cell for name, cell in itertools.zip_longest(columns, cells, fillvalue="") if name}


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a table: check the path.")


def _text(cell: object) -> str:
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    text = "" if cell is None else str(cell)
    if not (text.isascii() and text.isprintable()):
        text = re.sub("[\0\ufeff\u200b]", "", unicodedata.normalize("NFKC", text))
    text = " ".join(text.split())
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # How CSVs keep zeros.


def _csv(path: Path, separator: str) -> CellRows:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines, done = iter(lambda: file.readline(_LONGEST_LINE), ""), 0
        try:
            for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
                yield [_text(cell) for cell in cells]
                done += 1
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text: save it as .xlsx or as CSV UTF-8.") from None
        except csv.Error:
            raise _Misquoted(f"Row {done + 1} of {path} has a stray quotation mark: remove it.") from None


def _excel(path: Path, sheet: str | None) -> dict[str, Callable[[], CellRows]]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and validations that it skips
    try:
        with zipfile.ZipFile(path) as parts:
            _check_size(path, sum(part.file_size for part in parts.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (KeyError, OSError, ValueError, SyntaxError, zipfile.BadZipFile):
        raise UserError(f"{path} is not an Excel workbook: save it as .xlsx or CSV.") from None
    pages = {page.title: page for page in book.worksheets}
    if sheet is not None and sheet not in pages:
        raise UserError(f"{path} has no sheet {sheet}: {nearest(sheet, pages)}")

    def reader(title: str) -> Callable[[], CellRows]:
        pages[title].reset_dimensions()  # Exporters often state them wrongly.
        with zipfile.ZipFile(path) as parts:  # openpyxl finds merges only by holding every cell.
            merges = _MERGE.findall(parts.read(pages[title]._worksheet_path))
        spans = [openpyxl.utils.range_boundaries(merge.decode()) for merge in merges]
        return lambda: _unmerged(pages[title].iter_rows(values_only=True), spans)

    return {title: reader(title) for title in ([sheet] if sheet else pages)}


def _unmerged(rows: Iterable[Sequence[object]], spans: list[tuple[int, int, int, int]]) -> CellRows:
    """A cell that is merged down several rows, as a patient's often is, holds for each of them."""
    starts = defaultdict(list)
    for left, top, _, bottom in spans:
        starts[top].append((left - 1, bottom))
    held: dict[int, tuple[int, str]] = {}
    for line, row in enumerate(rows, 1):
        cells = dict(enumerate(map(_text, row)))
        held = {place: kept for place, kept in held.items() if kept[0] >= line}
        held |= {place: (bottom, cells.get(place, "")) for place, bottom in starts.get(line, ())}
        if any(cells.values()):
            cells |= {place: text for place, (_, text) in held.items()}
        yield [cells.get(place, "") for place in range(max(cells, default=-1) + 1)]
