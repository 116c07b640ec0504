"""The time of five folds of a frozen encoder, against that of one `embed`. Each starts from a cold cache.

python -m benchmarks.crossval SHARDS [options of crossval, such as --task gardner]

Both see all 8 views of the default backbone, or of --backbone. The folds take --all-patients, so that they
embed as many samples as `embed` does if all are labelled and of one time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from embryo_dist.config.training import Recipe
from embryo_dist.models.backbone import plan_backbone
from embryo_dist.models.networks.sources import DEFAULT
from embryo_dist.shards.reading import open_shards


def seconds(*command: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "embryo_dist", *command, "--out", f"{folder}/out"],
            env=os.environ | {"EMBRYO_DIST_CACHE": f"{folder}/cache"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("shards")
    parser.add_argument("--backbone", default=DEFAULT)
    given, others = parser.parse_known_args()
    plan_backbone(Recipe(backbone=given.backbone), open_shards(given.shards).shape)  # Fetches the weights.
    embed = seconds("embed", given.backbone, "--data", given.shards)
    frozen = ["--backbone", given.backbone, "--unfreeze", "0", "--folds", "5", "--all-patients"]
    folds = seconds("crossval", "--data", given.shards, *frozen, *others)
    print(f"embed: {embed:.1f} s; five folds: {folds:.1f} s; ratio: {folds / embed:.2f}")
