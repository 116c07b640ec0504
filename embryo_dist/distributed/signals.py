"""Signals that ask a job to save its work and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_requests: list[threading.Event] = []
"""Those that are open. A signal sets them all, in case it comes too late for the innermost to act."""


@contextmanager
def stop_request() -> Iterator[threading.Event]:
    """An event that these signals set in place of ending the process. A second Ctrl-C does end it."""
    requested = threading.Event()

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if "RANK" not in os.environ:  # Not `say`: this may have interrupted it.
                os.write(2, b"\nsaving before the stop; Ctrl-C again stops at once\n")
        for each in _requests:
            each.set()

    if threading.current_thread() is not threading.main_thread():  # Signals are then someone else's.
        yield requested
        return
    _requests.append(requested)
    before = {number: signal.signal(number, note) for number in STOP}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)  # A rank starts with them held back until now.
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _requests.remove(requested)
