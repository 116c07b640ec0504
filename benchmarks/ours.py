"""Train as a sweep's worker does, one trial after another in one process, and time each from outside.

python -m benchmarks.ours FOLDER '[{"batch_size": 16, "timed": 6}, ...]'
python -m benchmarks.ours FOLDER '{"epochs": 200}'    # not a list: one whole job
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from embryo_dist import TrainConfig
from embryo_dist.runs import Run
from embryo_dist.training.train import best_score, epochs, train

# The weights' values do not change the speed, and a GPU node may have no network.
USUAL = {"pretrained": False, "lr": 1e-5, "wandb": "disabled", "devices": 1, "patience": 1000}


def trial(folder: Path, options: dict, began: float) -> dict:
    with tempfile.TemporaryDirectory() as out:
        timed = options.pop("timed", None)  # The job stays long, so that it makes a long job's choices.
        with closing(epochs(TrainConfig(data=folder / "shards", out=out, **USUAL | options))) as validations:
            ends = [time.time() for _ in itertools.islice(validations, timed)]
        score = best_score(Run(Path(out)))
        lines = [line for line in Run(Path(out)).metrics() if "loss" in line and line["epoch"] <= len(ends)]
    # An epoch's speed: its steps over the time that its lines account for, which leaves out validation.
    steps, seconds = [0] * len(ends), [0.0] * len(ends)
    for before, line in zip([{"step": 0}, *lines], lines, strict=False):
        steps[line["epoch"] - 1] += line["step"] - before["step"]
        seconds[line["epoch"] - 1] += (line["step"] - before["step"]) / line["views_per_second"]
    epoch = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    return {
        "speeds": [count / taken for count, taken in zip(steps, seconds, strict=True)][1:],
        "setup": ends[0] - began - epoch,
        "score": score,
        "seconds": time.time() - began,
        "memory": lines[-1].get("gpu_memory_gib"),
    }


def trials(folder: Path, each: list[dict]) -> dict:
    found = [
        trial(folder, options, time.time() if number else psutil.Process().create_time())
        for number, options in enumerate(each)
    ]
    return {**found[0], "trials": found}


def job(folder: Path, options: dict) -> dict:
    with tempfile.TemporaryDirectory() as out:
        return train(TrainConfig(data=folder / "shards", out=out, **USUAL | options))


if __name__ == "__main__":
    given = json.loads(sys.argv[2])
    print(json.dumps((trials if isinstance(given, list) else job)(Path(sys.argv[1]), given)))
