"""The `demo` command: the whole job, on synthetic embryos."""

import shlex
from dataclasses import fields
from typing import Any

from embryo_dist.config.demo import DemoConfig
from embryo_dist.config.shards import BuildConfig
from embryo_dist.config.tracking import TrackingOptions
from embryo_dist.config.training import TrainConfig
from embryo_dist.files import write_text
from embryo_dist.ingest.build import build_shards
from embryo_dist.outputs import DEMO, claimed
from embryo_dist.synthetic.cohort import PATTERN, simulate
from embryo_dist.tables import write_table
from embryo_dist.terminal import say
from embryo_dist.training.train import train

SIZE = 40
"""Of a stored image. It is what lets two CPU cores finish in minutes."""


def demo(config: DemoConfig) -> dict[str, Any]:
    """Simulate a cohort, build its shards and train on them, or carry on. Returns the run's results."""
    frames, labels, shards, run = (config.out / name for name in ("frames", "labels.csv", "shards", "run"))
    record = f"Synthetic embryos from: embryo-dist demo --patients {config.patients} --seed {config.seed}\n"
    with claimed(DEMO, config.out, record=record):
        write_text(config.out / "synthetic.txt", record)
        if not labels.exists():
            say(f"Simulating the embryos of {config.patients} synthetic patients in {frames}.")
            write_table(simulate(frames, config.patients, config.seed), labels)
        build_shards(
            BuildConfig(
                images=frames,
                pattern=PATTERN,
                labels=labels,
                out=shards,
                size=SIZE,
                seed=config.seed,
                synthetic=True,
            )
        )
        results = train(
            TrainConfig(
                data=str(shards),
                out=run,
                backbone="cbr-tiny",
                epochs=config.epochs,
                lr=4e-4,
                seed=config.seed,
                devices=1,  # More would make the batch larger, and leave too few steps.
                subgroups=("clinic",),
                against=("grade",),
                **{field.name: getattr(config, field.name) for field in fields(TrackingOptions)},
            )
        )
    source = ["--images", frames, "--pattern", PATTERN, "--labels", labels]
    predict = ["predict", run, *source, "--out", config.out / "scores.csv"]
    say("These embryos are synthetic, so the figures say nothing about real ones.")
    say(f"To score them from their raw frames: embryo-dist {shlex.join(map(str, predict))}")
    return results
