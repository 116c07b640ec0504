"""What the training benchmarks share: synthetic samples in both stacks' formats, and a clean process."""

import io
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from embryo_dist import BuildConfig, build_shards

os.environ["EMBRYO_DIST_FEATURE_CACHE_GIB"] = "0"  # A repeated job would be spared its scoring.

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # Our training code sets it, and the stock stack must not inherit it.
PAPER = {"train": 2306, "val": 256, "test": 452}


def prepare(folder: Path, counts: dict[str, int], size: int = 224) -> None:
    """Write the same synthetic images as our shards, and as the tars of PNGs that the stock stack reads."""
    import webdataset

    def draw(number: int) -> bytes:
        random = np.random.default_rng(number)
        noise = random.integers(256, size=(size, size, 3), dtype=np.uint8)
        image = cv2.GaussianBlur(noise, (0, 0), 1.5 + 0.1 * (number % 2) + random.normal(0, 0.1))
        png = cv2.imencode(".png", image)[1].tobytes()
        (folder / "images" / f"{number}.png").write_bytes(png)
        return png

    (folder / "images").mkdir(parents=True)
    labels = pd.DataFrame({"split": np.repeat(list(counts), list(counts.values()))})
    labels.assign(embryo=labels.index, viability=labels.index % 2).to_csv(folder / "labels.csv", index=False)
    with ThreadPoolExecutor() as threads:
        pngs = list(threads.map(draw, labels.index))
    for split, members in labels.groupby("split"):
        with webdataset.ShardWriter(str(folder / f"stock-{split}-%04d.tar"), maxcount=80, verbose=0) as tars:
            for number in members.index:
                tars.write({"__key__": str(number), "png": pngs[number], "cls": number % 2})
    source = {"images": folder / "images", "labels": folder / "labels.csv", "group_by": "embryo"}
    with redirect_stdout(io.StringIO()):
        build_shards(BuildConfig(**source, crop="none", size=size, synthetic=True, out=folder / "shards"))


def measure(stack: str, folder: Path, options: object, cache: Path | None = None, cores: int | None = None):
    """Run `ours` or `stock`, and return the JSON on its last line. Its compile caches start cold."""
    with tempfile.TemporaryDirectory() as cold:
        caches = {name: f"{cache or cold}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        environment = {name: value for name, value in os.environ.items() if name != HUGE_PAGES}
        pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        command = [*pinned, sys.executable, "-m", f"benchmarks.{stack}", folder, json.dumps(options)]
        done = subprocess.run(
            command, env=environment | caches, stdout=subprocess.PIPE, text=True, check=True
        )
    return json.loads(done.stdout.splitlines()[-1])
