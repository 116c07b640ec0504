"""What a user waits for before any work: help, and a mistake in the options."""

import subprocess
import sys
from statistics import median

from benchmarks.wide.timing import Row, seconds


def launched(*arguments):
    def once():
        subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)

    return median(seconds(once) for _ in range(5))


def rows(folder):
    (folder / "misspelt.yaml").write_text("temprature: 0.1\n")
    floor = launched("-c", "import argparse, pydantic.dataclasses, yaml")
    for job, arguments in {
        "`train --help`": ["train", "--help"],
        "`sweep`, with a misspelt key": ["sweep", "--config", folder / "misspelt.yaml"],
    }.items():
        taken = launched("-m", "embryo_dist", *arguments)
        yield Row(job, taken, taken, "Python importing pydantic and YAML", floor)
