"""Steady SupCon training of ResNet-50 at 224 px, loader included, beside the stock stack.

python benchmarks/train.py               # on a GPU if there is one
python benchmarks/train.py --sweep       # also 16 trials of 10 epochs
python benchmarks/train.py --scaling     # ours on 1, 2, 4... of this node's GPUs
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median

import torch
from workload import PAPER, measure, prepare

TRIALS, TRIAL_EPOCHS = 16, 10


def show(name: str, found: dict, baseline: dict) -> None:
    speeds = found["speeds"]
    digits = 0 if min(speeds) > 100 else 1
    speed = "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(median(speeds), min(speeds), max(speeds), n=digits)
    memory = f"{found['memory']:.1f}" if found["memory"] else ""
    ratio = median(speeds) / median(baseline["speeds"])
    print(f"| {name} | {speed} | {ratio:.2f} | {found['setup']:.0f} | {memory} |", flush=True)


def ours(folder: Path, *trials: dict, cache: Path | None = None, cores: int | None = None) -> dict:
    return measure("ours.py", folder, json.dumps(trials), cache=cache, cores=cores)


def on_cpu(folder: Path) -> None:
    settings = ["fp32", "tuned"] + ["bf16"] * bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    stock = {setting: measure("stock.py", folder, setting, 8, 1, 1) for setting in settings}
    best = max(stock.values(), key=lambda found: median(found["speeds"]))
    for setting, found in stock.items():
        show(f"stock, {setting}, batch 8", found, best)
    show("ours, batch 8", ours(folder, {"batch_size": 8, "timed": 6}), best)


def on_gpu(folder: Path, batches: list[int], options: dict, sweep: bool) -> None:
    workers, stock = max(len(os.sched_getaffinity(0)) - 2, 1), {}
    for batch in batches:
        steps, job = max(1280 // batch, 20), {"batch_size": batch, "timed": 6, **options}
        stock[batch] = measure(
            "stock.py", folder, "compiled", batch, workers, steps, cache=folder / f"stock{batch}"
        )
        show(f"stock, compiled, batch {batch}", stock[batch], stock[batch])
        show(f"ours, batch {batch}", ours(folder, job, cache=folder / f"ours{batch}"), stock[batch])
    streamed = ours(folder, job | {"stream": "always"}, cache=folder / f"ours{batch}", cores=4)
    show(f"ours, batch {batch}, streamed on 4 cores, caches warm", streamed, stock[batch])
    if sweep:
        warm = measure("stock.py", folder, "compiled", 16, workers, 40, cache=folder / "stock16")
        time_sweep(folder, options, stock[16], warm)


def time_sweep(folder: Path, options: dict, cold: dict, warm: dict) -> None:
    grid = [
        (head, temperature)
        for head in ("mlp", "rff")
        for temperature in (0.03, 0.05, 0.07, 0.1, 0.2, 0.3, 0.5, 1)
    ]
    shared = {"epochs": TRIAL_EPOCHS, "compile": "always", **options}  # As a sweep of this length decides.
    trials = ours(folder, *({"head": head, "temperature": t, **shared} for head, t in grid))["trials"]
    steps = 2 * PAPER["train"] * TRIAL_EPOCHS / median(cold["speeds"])
    stock = cold["setup"] + (TRIALS - 1) * warm["setup"] + TRIALS * steps
    total = sum(trial["seconds"] for trial in trials)
    print(
        f"\n{TRIALS} trials of {TRIAL_EPOCHS} epochs: ours {total:.0f} s, validation included, of which "
        f"{median(trial['setup'] for trial in trials[1:]):.1f} s is a later trial's set-up, and "
        f"{median(trial['epoch'] for trial in trials):.2f} s an epoch.\nStock, projected from its set-up "
        f"({cold['setup']:.0f} s cold, {warm['setup']:.0f} s cached) and speed, with no validation: "
        f"{stock:.0f} s, or {stock / total:.1f} times as long."
    )


def scaling(folder: Path, batch: int) -> None:
    counts = [2**power for power in range(torch.cuda.device_count().bit_length())]
    found = {
        count: ours(folder, {"batch_size": batch * count, "timed": 20, "devices": count}) for count in counts
    }
    for count in counts:
        show(f"ours, {count} GPUs, batch {batch} each", found[count], found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--options", type=json.loads, default={}, help="of `train`, as JSON")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    options, gpu = parser.parse_args(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), PAPER if gpu else {"train": 8, "val": 2, "test": 2})
        hardware = torch.cuda.get_device_name() if gpu else "CPU"
        print(f"\n{hardware}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}\n")
        print("| | views/s: median (range) | ratio | set-up, s | peak GiB |\n|---|---|---|---|---|")
        if not gpu:
            on_cpu(folder)
        elif options.scaling:
            scaling(folder, options.batches[0])
        else:
            on_gpu(folder, options.batches, options.options, options.sweep)


if __name__ == "__main__":
    main()
