"""Time a command and its Python function in one run, and whatever it is set beside."""

import subprocess
import sys
import time
from dataclasses import dataclass

# What `embryo-dist` does, with a clock around the function.
_CLOCKED = """
import sys, time, embryo_dist
from embryo_dist.config.commands import COMMANDS, parse
from embryo_dist.importing import for_good
name, options = parse(sys.argv[1:])
with for_good():
    function = getattr(embryo_dist, COMMANDS[name].function)
began = time.perf_counter()
function(options)
print(time.perf_counter() - began)
"""


@dataclass(frozen=True)
class Row:
    job: str
    command: float
    """Seconds from the start of a new process to its end."""
    function: float
    """Seconds within the Python function, once it is imported."""
    beside: str
    """The floor, or the stock equivalent."""
    reference: float
    """Its seconds, imports apart."""


def timed(*arguments):
    """The seconds that `embryo-dist ARGUMENTS` takes: as a command, and as a function."""
    began = time.perf_counter()
    ended = subprocess.run(
        [sys.executable, "-c", _CLOCKED, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    )
    return time.perf_counter() - began, float(ended.stdout.split()[-1])


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
