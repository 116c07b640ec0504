"""What the user sees while waiting: a live bar on a terminal, plain lines in a log."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Self, TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10.0

_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a line, from the first rank only. It may end up in a log: keep identifiers out."""
    if _speaks():
        _console.print(message)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def waiting(title: str) -> AbstractContextManager[object]:
    """On a terminal, a spinner for work that cannot be counted."""
    return _console.status(title) if _console.is_terminal and _speaks() else nullcontext()


class Progress:
    """Count work towards `total`, with the time left."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self._title, self._total, self._done, self._first = title, total, done, done
        self._started = self._last_line = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
            rich.progress.TimeRemainingColumn(),
            console=_console,
            transient=True,
            disable=not (_console.is_terminal and _speaks()),
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        self._bar.update(self._task, completed=self._done, note=note)
        now = time.monotonic()
        if self._bar.disable and count and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            pace = (now - self._started) / (self._done - self._first)
            left = timedelta(seconds=round(pace * (self._total - self._done)))
            parts = [f"{self._title} {self._done}/{self._total}", note, f"{left} left"]
            say(", ".join(filter(None, parts)))


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with Progress(title, total) as progress:
        for item in items:
            yield item
            progress.advance()
