"""End a job whose ranks have stopped making progress, and say which rank held up the others.

A rank that waits in a collective runs no Python, not even a signal's handler, so threads keep the watch.
"""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from embryo_dist.distributed.signals import STOP
from embryo_dist.errors import Stalled

SLOW_SECONDS = 1800.0
"""The least time that setting up, compiling and saving are given."""
STOPPING_SECONDS = 15.0
"""How long a step is waited for after a signal to stop, unless steps take longer. Slurm kills after 30."""
SECONDS_TO_ANSWER = 4.0
TICK = 0.5


class Watchdog:
    def __init__(self, timeout: float = SLOW_SECONDS) -> None:
        self.timeout, self.slow_timeout = timeout, max(timeout, SLOW_SECONDS)
        self._beats, self._slow = 0, True
        self._alarm, self._done = threading.Event(), threading.Event()
        self._collectives: dict[int, int] = {}
        """How many collectives each rank that answered the alarm has entered."""

    def beat(self, *, slow: bool | None = None) -> None:
        """Note progress. With `slow`, also say whether what comes next may take long, as set-up does."""
        self._beats += 1
        self._slow = self._slow if slow is None else slow

    @contextmanager
    def watching(self, hosts: dist.ProcessGroup, report: Callable[[Stalled], None]) -> Iterator[None]:
        """If the ranks stall within the block, `report` it and end this process."""
        signals, sender = socket.socketpair()
        with signals, sender:
            sender.setblocking(False)
            before = signal.set_wakeup_fd(sender.fileno())
            timer = threading.Thread(target=self._time, args=[signals, hosts.size(), report], daemon=True)
            answerer = threading.Thread(target=self._answer, args=[hosts], daemon=True)
            timer.start()
            answerer.start()
            try:
                yield
            finally:
                signal.set_wakeup_fd(before)
                if not self._alarm.is_set():  # Otherwise a collective broke because a rank has reported.
                    self._done.set()
                    sender.close()
                timer.join()
                answerer.join(SECONDS_TO_ANSWER)

    def _time(self, signals: socket.socket, ranks: int, report: Callable[[Stalled], None]) -> None:
        """Time is counted in ticks, so that a job which was suspended as a whole has not stalled."""
        idle, longest_step, seen, slow, stopping = 0.0, 0.0, 0, True, False
        while not self._alarm.is_set():
            if select.select([signals], [], [], TICK)[0]:
                stopping |= any(number in STOP for number in signals.recv(64))
            if self._done.is_set():
                return
            if seen != self._beats:
                longest_step = longest_step if slow else max(longest_step, idle)
                idle, seen, slow = 0.0, self._beats, self._slow
            idle += TICK
            hurried = stopping and idle > max(STOPPING_SECONDS, 3 * longest_step)
            if idle > self.slow_timeout if slow else idle > self.timeout or hurried:
                self._alarm.set()
        time.sleep(SECONDS_TO_ANSWER)
        report(stalled(self._culprits(ranks), idle))
        os._exit(Stalled.exit_status)

    def _answer(self, hosts: dist.ProcessGroup) -> None:
        """Share the alarm and the answers through the store. That can hang too, hence a thread of its own."""
        store = hosts.get_group_store()
        with suppress(RuntimeError):  # The store has gone with its rank.
            while not (self._alarm.is_set() or store.check(["alarm"])):
                if self._done.wait(TICK):
                    return
            self._alarm.set()
            groups: list[Any] = [dist.group.WORLD, hosts]
            entered = sum(group._get_sequence_number_for_group() for group in groups)
            store.set("alarm", "")
            store.set(f"collectives/{hosts.rank()}", str(entered))
            while not self._done.wait(TICK / 2):
                for rank in set(range(hosts.size())) - set(self._collectives):
                    if store.check([f"collectives/{rank}"]):
                        self._collectives[rank] = int(store.get(f"collectives/{rank}"))

    def _culprits(self, ranks: int) -> list[int]:
        """Those that cannot even answer, or else those that the others are waiting for."""
        entered = dict(self._collectives)
        if not entered:
            return [0]  # It holds the store.
        silent = [rank for rank in range(ranks) if rank not in entered]
        return silent or sorted(rank for rank in entered if entered[rank] < max(entered.values()))


def stalled(ranks: Sequence[int], seconds: float) -> Stalled:
    who = f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "All ranks alike"
    return Stalled(
        f"{who} made no progress for {seconds:.0f} s, so the job was ended: the same command resumes from "
        "the last checkpoint (raise --stall-timeout if a step can take that long)."
    )
