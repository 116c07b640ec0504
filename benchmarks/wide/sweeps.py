"""`sweep`, beside the same trials as a Ray Tune function, and beside their training alone."""

import contextlib
import os
import subprocess
import sys

import yaml

from benchmarks.wide.timing import Row, seconds, timed
from embryo_dist import TrainConfig
from embryo_dist.training.train import epochs
from tests import packing

TRIAL = {"backbone": "cbr-tiny", "epochs": 2, "wandb": "disabled"}

# As Ray Tune's guides wire it: a function that reports each epoch, in a new process for each trial.
STOCK = """
import os, sys, time, ray, yaml
from ray import tune

def trial(values):
    from embryo_dist import TrainConfig
    from embryo_dist.training.train import epochs
    for line in epochs(TrainConfig(**values, out=tune.get_context().get_trial_dir() + "/run")):
        tune.report({"score": line["val_auc"]})

options, temperatures = yaml.safe_load(sys.argv[1])
began = time.perf_counter()
ray.init("local", num_cpus=min(len(os.sched_getaffinity(0)), 4), num_gpus=0, include_dashboard=False,
         object_store_memory=2**27, log_to_driver=False, _temp_dir=os.path.expanduser("~"))
results = tune.Tuner(trial, param_space=options | {"temperature": tune.grid_search(temperatures)},
                     run_config=tune.RunConfig(verbose=0)).fit()
assert not results.errors, results.errors
ray.shutdown()
print(time.perf_counter() - began)
"""


def rows(folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    options = TRIAL | {"data": str(packing.blobs(folder / "shards", (64, 32, 32)))}
    for count in (2, 16):
        temperatures = [round(0.05 * (1 + index), 2) for index in range(count)]
        file = folder / f"{count}.yaml"
        grid = {"search": "grid", "prune": False, "space": {"temperature": temperatures}}
        file.write_text(yaml.safe_dump(options | grid))
        job = f"sweep, {count} trials of 2 epochs on 64 embryos"
        ours = timed("sweep", "--config", file, "--out", folder / f"sweep-{count}")
        yield Row(job, *ours, "a Ray Tune function", _stock(options, temperatures, folder))
    _alone(options, [1.0], folder)  # Warms up.
    bare = seconds(_alone, options, temperatures, folder)
    yield Row(job, *ours, "the trials in turn, in one warm process", bare)


def _stock(options, temperatures, folder):
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # In HOME, it keeps Ray from asking clouds.
    private = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-c", STOCK, yaml.safe_dump([options, temperatures])]
    ended = subprocess.run(command, env=os.environ | private, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr)
    return float(ended.stdout.split()[-1])


def _alone(options, temperatures, folder):
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        for temperature in temperatures:
            list(epochs(TrainConfig(**options, temperature=temperature, out=folder / f"alone-{temperature}")))
