"""What streaming costs the host: views for each second of one core, beside the stock loader.

python -m benchmarks.loader
"""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import psutil
import torch

from benchmarks import stock
from benchmarks.workload import prepare
from embryo_dist.config.training import TaskOptions
from embryo_dist.data.augment import augment, draw_paya
from embryo_dist.data.loader import Loader
from embryo_dist.data.pixels import Streamed
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.data.task import choose_task
from embryo_dist.distributed.world import World
from embryo_dist.shards.reading import open_shards

BATCH, SAMPLES = 16, 1024


def show(name: str, batches: Iterator[object], steps: int) -> None:
    """Three stretches, the first of which is warm-up."""
    marks = []
    for _ in range(3):
        for _ in itertools.islice(batches, steps):
            pass
        marks.append((time.process_time(), psutil.Process().memory_info().rss / 2**20))
    (began, first), _, (ended, last) = marks
    print(f"| {name} | {2 * 2 * BATCH * steps / (ended - began):,.0f} | {last - first:+.0f} |")


def main(folder: Path) -> None:
    prepare(folder, {"train": SAMPLES, "val": 2, "test": 2})
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    print("\n| | views a CPU-second | growth of memory, MiB |\n|---|---|---|")
    show("stock", iter(stock.loader(folder, stock.Options(batch=BATCH, workers=0))), 64)

    task, world = choose_task(open_shards(folder / "shards"), TaskOptions()), World(torch.device("cpu"))
    rows, sampler = task.rows("train"), BatchSampler(SAMPLES, BATCH, BATCH, 100, 0, world)
    batches = Loader(
        sampler,
        Streamed(task.shards, world.device),
        rows,
        task.targets[0].levels(task.samples(rows)).indices[:, None],
        2,
        draw_paya,
    )
    show("ours, as it feeds a GPU, which augments", batches(range(sampler.steps)), 2000)
    show(
        "ours, augmenting on the CPU too",
        (augment(*batch.inputs) for batch in batches(range(sampler.steps))),
        32,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
