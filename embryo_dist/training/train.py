"""The `train` command."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from embryo_dist.config.training import TrainConfig
from embryo_dist.distributed.launch import Line, count_devices, launch, on_leading_node
from embryo_dist.distributed.world import World
from embryo_dist.runs import Run
from embryo_dist.terminal import say
from embryo_dist.tracking.wandb_run import tracked
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.stages import both_stages, first_stage


def train(config: TrainConfig) -> dict[str, Any]:
    """Train, score and report one model, or carry on doing so. Returns what results.json holds."""
    job, run = plan(config), Run(config.out)
    if run.results_file.exists():
        say(f"this run is already done: its results are in {run.results_file.name}")
    else:
        for _ in _lines(both_stages, job):
            pass
    return run.results() if on_leading_node() else {}


def epochs(config: TrainConfig) -> Generator[Line, None, None]:
    """Train the encoder alone, yielding each new epoch's validation. `train` can finish the run later."""
    job = plan(config)
    if not Run(config.out).results_file.exists():
        with closing(_lines(first_stage, job)) as lines:
            yield from (line for line in lines if "kept" in line)


def best_score(run: Run) -> float | None:
    """The validation AUC of the epoch that the run keeps."""
    return next((line["val_auc"] for line in reversed(run.metrics()) if line.get("kept")), None)


def _lines(stages: Callable[[Plan, World], Iterator[Line]], job: Plan) -> Generator[Line, None, None]:
    config, devices = job.config, count_devices(job.config.devices)
    if devices > 1:
        say(f"starting {devices} ranks")
    lines = launch(stages, job, devices, grouped=config.engine != "ddp")
    yield from tracked(lines, config) if on_leading_node() else lines
