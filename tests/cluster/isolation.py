"""For tests that start daemons: where they may run, and how to wait for them to come and go."""

import contextlib
import os
import secrets
import shutil
import time

import psutil
import pytest

MARK = "EMBRYO_TEST_MARK"


def require_isolation(*programs):
    """Ray and Slurm listen on every interface and look names up, so they get a network of their own."""
    interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    reasons = [f"{program} is not installed" for program in programs if not shutil.which(program)]
    if interfaces != {"lo"}:
        reasons.append("this is not a network namespace with loopback only")
    if "slurmd" in programs and os.geteuid():
        reasons.append("Slurm's daemons need root")
    if reasons:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("; ".join(reasons))


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


class Family:
    """The processes that inherit `environment`, wherever they are reparented."""

    def __init__(self):
        self._mark = secrets.token_hex(8)
        self.environment = {MARK: self._mark, "SPT_NOENV": "1"}  # Ray's process titles would overwrite it.

    def living(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark and process.pid != os.getpid():
                    found.append(process)
        return found

    def assert_gone(self):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not self.living(), 60)
        assert [process.cmdline() for process in self.living()] == []

    def end(self):
        for process in self.living():
            with contextlib.suppress(psutil.Error):
                process.kill()
