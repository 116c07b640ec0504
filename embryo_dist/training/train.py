"""The `train` command."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from embryo_dist.config.schema import flag
from embryo_dist.config.training import TrainConfig
from embryo_dist.distributed.launch import Metrics, count_devices, count_ranks, launch, on_main_node
from embryo_dist.distributed.world import World, is_rank
from embryo_dist.errors import FastPathFailed, UserError
from embryo_dist.runs import Run, validation_score
from embryo_dist.terminal import say
from embryo_dist.tracking.wandb_run import tracked
from embryo_dist.training.fast.self_check import FALLS_BACK, SELF_CHECK
from embryo_dist.training.finalize import report_again
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.stages import both_stages, first_stage

Stages = Callable[[Plan, World], Iterator[Metrics]]


def train(config: TrainConfig) -> dict[str, Any]:
    """Train, score and report one model, or carry on doing so. Returns what results.json holds."""
    return run_plan(plan(config))


def run_plan(job: Plan) -> dict[str, Any]:
    run = Run(job.config.out)
    if run.results_file.exists():
        say(f"this run is already done: its results are in {run.results_file.name}")
    elif run.trained:
        if on_main_node():
            report_again(job)
    else:
        for _ in _tracked(both_stages, job):
            pass
    return run.results() if on_main_node() else {}


def epochs(config: TrainConfig) -> Generator[Metrics, None, None]:
    """Train the encoder alone, yielding each new epoch's validation. `train` can finish the run later."""
    job = plan(config)
    if not Run(config.out).trained:
        with closing(_tracked(first_stage, job)) as lines:
            yield from (line for line in lines if "kept" in line)


def best_score(run: Run) -> float | None:
    """The validation score of the epoch that the run keeps."""
    return next((validation_score(line) for line in reversed(run.metrics()) if line.get("kept")), None)


def _tracked(stages: Stages, job: Plan) -> Generator[Metrics, None, None]:
    lines = _launched(stages, job)
    logged = replace(job.config, devices=count_ranks(job.config.devices))
    yield from tracked(lines, logged) if on_main_node() else lines


def _launched(stages: Stages, job: Plan) -> Generator[Metrics, None, None]:
    """The ranks' metrics. Where a part of the fast path breaks, new ranks carry on without it."""
    devices, grouped, latest = count_devices(job.config.devices), job.config.engine != "ddp", (-1, False)
    if devices > 1:
        say(f"starting {devices} ranks")
    while True:
        try:
            with closing(
                launch(stages, job, devices, grouped=grouped, stall_timeout=job.config.stall_timeout)
            ) as lines:
                for line in lines:
                    if (place := (line["step"], "kept" in line)) > latest:  # New ranks repeat some steps.
                        latest = place
                        yield line
            return
        except FastPathFailed as failure:
            switch = (
                flag(f"no_{failure.option}")
                if failure.value is False
                else f"{flag(failure.option)} {failure.value}"
            )
            if is_rank():  # These ranks are torchrun's.
                raise UserError(f"{failure}: run the same command with {switch}.") from None
            say(f"{SELF_CHECK} {failure}, {FALLS_BACK}, in new ranks and as with {switch}")
            job, grouped = replace(job, config=replace(job.config, **{failure.option: failure.value})), True
        gc.collect()
        with suppress(RuntimeError):  # A lone rank ran in this process, and its GPU may refuse any call.
            torch.cuda.empty_cache()
