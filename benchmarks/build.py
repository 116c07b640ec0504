"""Time `shards build` on synthetic exports: the size of the paper's, and a multiple of it.

python benchmarks/build.py --embryos 3014 --scales 1 10    # the larger needs 21 GB of disk
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from embryo_dist.synthetic import anatomy, microscope

HOURS, PLANES, SIDE, POOL = (90, 115), (-15, 0, 15), 500, 8


def photograph(folder: Path) -> list[list[Path]]:
    """A few synthetic focal stacks, as JPEGs."""
    rng, stacks = np.random.default_rng(0), []
    for number in range(POOL):
        well = microscope.empty_well(rng.uniform(0, 2 * np.pi), rng)
        embryo = anatomy.develop("high", HOURS[number % 2], 0.24, rng)
        planes = microscope.photograph(
            well, embryo, microscope.resting_place(well, embryo.radius, rng), 120, rng
        )
        stacks.append([folder / f"{number}_{plane}.jpg" for plane in PLANES])
        for path, plane in zip(stacks[-1], planes, strict=True):
            cv2.imwrite(str(path), cv2.resize(plane, (SIDE, SIDE)), [cv2.IMWRITE_JPEG_QUALITY, 85])
    return stacks


def distinct(jpeg: bytes, number: int) -> bytes:
    """Slightly other pixels for each number, or the build would take the copies for duplicates."""
    table, changed = jpeg.index(b"\xff\xdb") + 5, bytearray(jpeg)
    for bit in range(18):
        changed[table + 1 + bit] += number >> bit & 1
    return bytes(changed)


def export(folder: Path, embryos: int) -> None:
    stacks = photograph(folder)
    with (folder / "labels.csv").open("w") as labels:
        print("embryo,patient,viability", file=labels)
        for embryo in range(embryos):
            print(f"E{embryo},P{embryo // 6},{'viable' if embryo % 5 < 2 else 'nonviable'}", file=labels)
            well = folder / "frames" / f"E{embryo}"
            well.mkdir(parents=True)
            for number, hour in enumerate(HOURS, 2 * embryo):
                for plane, original in zip(PLANES, stacks[number % POOL], strict=True):
                    if plane == 0:
                        (well / f"{hour}_0.jpg").write_bytes(distinct(original.read_bytes(), number))
                    else:
                        (well / f"{hour}_{plane}.jpg").hardlink_to(original)


def measure(folder: Path) -> tuple[float, float, float]:
    """The whole command's wall seconds, CPU seconds and peak MiB."""
    command = [
        sys.executable,
        "-m",
        "embryo_dist",
        "shards",
        "build",
        "--images",
        "frames",
        "--out",
        "shards",
    ]
    command += ["--labels", "labels.csv", "--pattern", "{embryo}/{hpi}_{focal}.jpg"]
    started = time.perf_counter()
    build = subprocess.Popen(command, cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(build.pid, 0)
    if status:
        sys.exit("The build failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embryos", type=int, default=3014)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--scratch", help="Where to write; it is cleaned afterwards.")
    options = parser.parse_args()
    results = {}
    for embryos in (options.embryos * scale for scale in options.scales):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            export(Path(scratch), embryos)
            results[embryos] = measure(Path(scratch))
    first_wall, _, first_peak = next(iter(results.values()))
    print("| Embryos | Wall s | CPU s | Peak MiB | Time × | Memory × |\n|---|---|---|---|---|---|")
    for embryos, (wall, cpu, peak) in results.items():
        growth = f"{wall / first_wall:.1f} | {peak / first_peak:.2f}"
        print(f"| {embryos:,} | {wall:.1f} | {cpu:.1f} | {peak:.0f} | {growth} |")


if __name__ == "__main__":
    main()
