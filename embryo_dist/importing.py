"""A quicker start for the processes that are ours: the command, and each rank."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def for_good() -> Iterator[None]:
    """What the block imports is never garbage. To search it would take a quarter of the start-up."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@atexit.register
def _thaw_for_triton() -> None:
    """From 3.9 it prints a page about leaks unless it is collected. That costs an exit most of a second."""
    release = getattr(sys.modules.get("triton"), "__version__", "0.0")
    if tuple(map(int, release.split(".")[:2])) >= (3, 9):
        gc.unfreeze()
