"""SupCon training of ResNet-50 at 224 px beside the stock stack, on a GPU if there is one.

steady    views a second, loader included, and peak memory
job       the paper's whole viability job, from cold caches
sweep     16 trials of 10 epochs (GPU only)
accuracy  the validation AUC of the fast path and the plain one, over three seeds
scaling   ours on 1, 2, 4... of this node's GPUs (only if it is named)
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.workload import PAPER, measure, prepare
from embryo_dist import BuildConfig, build_shards
from embryo_dist.synthetic.cohort import PATTERN, simulate
from embryo_dist.tables import write_table
from embryo_dist.threads import cores

GPU = torch.cuda.is_available()
WORKERS = max(cores() - 2, 1)
TRIALS, TRIAL_EPOCHS = 16, 10
HEADING = "\n| | views/s: median (range) | ratio | set-up, s | peak GiB |\n|---|--:|--:|--:|--:|"
PLAIN = {"precision": "fp32", "fused": False, "compile": "never", "cuda_graph": False, "stream": "always"}


def show(name, found, baseline):
    speeds = found["speeds"]
    digits = 0 if min(speeds) > 100 else 1
    speed = "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(median(speeds), min(speeds), max(speeds), n=digits)
    memory = f"{found['memory']:.1f}" if found["memory"] else ""
    ratio = median(speeds) / median(baseline["speeds"])
    print(f"| {name} | {speed} | {ratio:.2f} | {found['setup']:.0f} | {memory} |", flush=True)


def compiled_stock(folder, batch):
    """Its cache is cold the first time."""
    options = {"setting": "compiled", "batch": batch, "workers": WORKERS, "steps": max(1280 // batch, 20)}
    return measure("stock", folder, options, cache=folder / f"stock{batch}")


def steady(folder, batches, options):
    print(HEADING)
    if not GPU:
        settings = ["fp32", "tuned"] + ["bf16"] * bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        stock = {
            name: measure("stock", folder, {"setting": name, "batch": 8, "steps": 1}) for name in settings
        }
        for setting, found in stock.items():
            show(f"stock, {setting}, batch 8", found, stock["fp32"])
        show(
            "ours, batch 8", measure("ours", folder, [{"batch_size": 8, "timed": 6} | options]), stock["fp32"]
        )
        return
    for batch in batches:
        trial, stock = {"batch_size": batch, "timed": 6} | options, compiled_stock(folder, batch)
        show(f"stock, compiled, batch {batch}", stock, stock)
        show(f"ours, batch {batch}", measure("ours", folder, [trial], cache=folder / f"ours{batch}"), stock)
    streamed = measure("ours", folder, [trial | {"stream": "always"}], cache=folder / f"ours{batch}", cores=4)
    show(f"ours, batch {batch}, streamed on 4 cores, caches warm", streamed, stock)


def job(folder, _batches, options):
    epochs, batch = (200, 16) if GPU else (3, 8)
    jobs = {
        "stock": {
            "setting": "compiled" if GPU else "fp32",
            "batch": batch,
            "workers": WORKERS,
            "epochs": epochs,
        },
        "ours": {"batch_size": batch, "epochs": epochs} | options,
    }
    seconds = {}
    for name, given in jobs.items():
        began = time.perf_counter()
        measure(name, folder, given)
        seconds[name] = time.perf_counter() - began
    print(f"\nA whole job of {epochs} epochs: stock {seconds['stock']:.0f} s, ours {seconds['ours']:.0f} s.")


def sweep(folder, _batches, options):
    temperatures = (0.03, 0.05, 0.07, 0.1, 0.2, 0.3, 0.5, 1)
    grid = [{"head": head, "temperature": value} for head in ("mlp", "rff") for value in temperatures]
    shared = {"epochs": TRIAL_EPOCHS, "compile": "always"} | options  # As a sweep of this length decides.
    trials = measure("ours", folder, [shared | point for point in grid])["trials"]
    total = sum(trial["seconds"] for trial in trials)
    stock = {"setting": "compiled", "batch": 16, "workers": WORKERS, "epochs": TRIAL_EPOCHS}
    cold, warm = (measure("stock", folder, stock, cache=folder / "trials")["seconds"] for _ in range(2))
    print(
        f"\n{TRIALS} trials of {TRIAL_EPOCHS} epochs: ours {total:.0f} s, "
        f"of which {median(trial['setup'] for trial in trials[1:]):.1f} s is a later trial's set-up. Stock, "
        f"projected from a first trial ({cold:.0f} s) and a second ({warm:.0f} s): "
        f"{cold + (TRIALS - 1) * warm:.0f} s."
    )


def accuracy(folder, _batches, options):
    """On synthetic embryos, from random weights. A CPU takes a small encoder, and bf16 even if it is slow."""
    folder, recipe = folder / "cohort", {"task": "viability", "lr": 4e-4, "epochs": 30}
    if not GPU:
        recipe |= {"backbone": "cbr-tiny", "epochs": 6, "precision": "bf16"}
    write_table(simulate(folder / "frames", 400 if GPU else 120, seed=1), folder / "labels.csv")
    source = {"images": folder / "frames", "pattern": PATTERN, "labels": folder / "labels.csv"}
    build_shards(BuildConfig(**source, size=224 if GPU else 32, synthetic=True, out=folder / "shards"))
    print("\n| path | validation AUC, seeds 0 to 2 | mean |\n|---|---|---|")
    for name, path in (("fast", options), ("plain", PLAIN)):
        trials = measure("ours", folder, [recipe | path | {"seed": seed} for seed in range(3)])["trials"]
        scores = [trial["score"] for trial in trials]
        print(f"| {name} | {', '.join(f'{score:.3f}' for score in scores)} | {sum(scores) / 3:.3f} |")


def scaling(folder, batches, options):
    print(HEADING)
    found = {}
    for count in (2**power for power in range(torch.cuda.device_count().bit_length())):
        trial = {"batch_size": batches[0] * count, "timed": 20, "devices": count} | options
        found[count] = measure("ours", folder, [trial])
        show(f"ours, {count} GPUs, batch {batches[0]} each", found[count], found[1])


def main():
    parts = {part.__name__: part for part in (steady, job, accuracy, *[sweep, scaling] * GPU)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=[name for name in parts if name != "scaling"]
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--options", type=json.loads, default={}, help="of `train`, as JSON")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), PAPER if GPU else {"train": 8, "val": 2, "test": 2})
        device = torch.cuda.get_device_name() if GPU else "CPU"
        print(f"\n{device}, {cores()} cores, torch {torch.__version__}")
        for name in given.only:
            parts[name](folder, given.batches, given.options)


if __name__ == "__main__":
    main()
