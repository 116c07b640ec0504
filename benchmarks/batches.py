"""Whether a larger batch learns as well: pretrained ResNet-18 with default options, on the demo's shards.

embryo-dist demo --out demo
python -m benchmarks.batches demo/shards runs/batches     # the same command carries on
"""

import argparse
import io
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from embryo_dist import TrainConfig, train
from embryo_dist.runs import Run


def row(shards: Path, out: Path, method: str, batch: int) -> str:
    runs = [Run(out / f"{method}-{batch}-{seed}") for seed in range(3)]
    for seed, run in enumerate(runs):
        recipe = {"method": method, "backbone": "resnet18.tv_in1k", "batch_size": batch, "seed": seed}
        with redirect_stdout(io.StringIO()):
            train(TrainConfig(data=shards, out=run.folder, devices=1, wandb="disabled", **recipe))
    config, scores = runs[0].config(), [run.results()["test"]["auc"] for run in runs]
    kept = [max(line["epoch"] for line in run.metrics() if line.get("kept")) for run in runs]
    cells = [
        *(method, config.batch_size, f"{config.lr:g}", config.patience),
        ", ".join(map(str, kept)),
        ", ".join(f"{score:.3f}" for score in scores),
        f"{fmean(scores):.3f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shards", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="+", default=["supcon", "ce"])
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 128, 512])
    given = parser.parse_args()
    print("| Method | Batch | Rate | Patience | Epoch kept | Test AUC, seeds 0 to 2 | Mean |")
    print("|---|--:|--:|--:|---|---|--:|")
    for method in given.methods:
        for batch in given.batches:
            print(row(given.shards, given.out, method, batch), flush=True)
