"""Every command, small and large, beside its floor or the stock stack: python -m benchmarks.wide"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

PARTS = ("start", "shards", "training", "evaluation", "sweeps")

os.environ["EMBRYO_DIST_FEATURE_CACHE_GIB"] = "0"  # A repeated job would be spared its scoring.
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
print("| Job | Command, s | Function, s | Beside | s | Function ÷ that |\n|---|--:|--:|---|--:|--:|")
for part in parser.parse_args().parts or PARTS:
    with tempfile.TemporaryDirectory() as folder:
        for row in importlib.import_module(f"benchmarks.wide.{part}").rows(Path(folder)):
            cells = f"{row.command:.2f} | {row.function:.2f} | {row.beside} | {row.reference:.2f}"
            print(f"| {row.job} | {cells} | {row.function / row.reference:.2f} |", flush=True)
