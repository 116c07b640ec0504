"""`crossval`: one run for each fold of patients. A fold is an ordinary run, with `--nested`."""

import io
import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np
import pandas as pd
import torch

from embryo_dist.config.tune import CrossvalConfig
from embryo_dist.data.folds import fold_names
from embryo_dist.distributed.launch import Metrics, count_devices, count_ranks, launch, on_main_node
from embryo_dist.distributed.signals import stop_request
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.evaluation.checks import check_report_options
from embryo_dist.files import write_text
from embryo_dist.models.feature_cache import cached_chunks
from embryo_dist.outputs import CROSSVAL, check_output, claimed
from embryo_dist.runs import FOLDS_FILE, FOLDS_FORMAT, Run, fold_folder, read_folds
from embryo_dist.shards.reading import open_shards
from embryo_dist.terminal import counted, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.stages import second_stage
from embryo_dist.training.train import run_plan
from embryo_dist.tune.devices import this_machine
from embryo_dist.tune.out_of_fold import report_out_of_fold
from embryo_dist.tune.pool import Pool
from embryo_dist.tune.start import check_resumable, run_on_head
from embryo_dist.tune.train_all import train_all
from embryo_dist.tune.trial import Trial


def crossval(config: CrossvalConfig) -> dict[str, Any]:
    """Train whichever folds are not done, and report on them all. Returns what results.json holds."""
    if needs_ray(config, count_ranks(1), this_machine().gpus):
        run_on_head(config, CROSSVAL, check_crossval, _on_the_pool)
    elif config.unfreeze == 0:
        list(launch(_on_one_encoder, (config, check_crossval(config)), count_devices(config.devices)))
    else:
        _in_turn(config, check_crossval(config))
    return Run(config.out).results() if on_main_node() else {}


def needs_ray(config: CrossvalConfig, nodes: int, gpus: int) -> bool:
    """Whether several folds are to train at once."""
    if config.unfreeze == 0:
        if nodes > 1:
            raise UserError("The folds of a frozen encoder take seconds, and run on one node: ask for one.")
        return False
    return bool(gpus >= 2 * config.ranks or nodes > 1 or config.ray_address or config.runs_per_device > 1)


def check_crossval(config: CrossvalConfig) -> list[Plan]:
    """Find its mistakes, fetch its weights, and write nothing. Returns the plan of each fold."""
    check_output(CROSSVAL, config.out, [config.data])
    if (config.out / FOLDS_FILE).exists():
        read_folds(config.out)  # Refuses a newer format.
    names = fold_names(open_shards(config.data).samples, config)
    plans = [_plan_fold(config, fold, name) for fold, name in enumerate(names)]
    check_report_options(plans[0].shards, config, plans[0].card.targets)
    if len({tuple(map(str, job.card.targets)) for job in plans}) > 1:
        raise UserError(
            "The folds have different classes: merge the rarest when building the shards, or use --where."
        )
    return plans


def _plan_fold(config: CrossvalConfig, fold: int, name: str) -> Plan:
    own = {"fold": fold, "out": fold_folder(config.out, fold)}
    # These are for the pooled report alone, and may change when it is drawn again.
    unreported: dict[str, Any] = {"subgroups": (), "against": (), "raters": (), "aggregate": None}
    # A frozen encoder has no steps to share out, or to log.
    stepless = {"devices": 1, "wandb": "disabled"} if config.unfreeze == 0 else {}
    options = config.training(own | unreported | stepless)
    try:
        job = plan(options, ranks=options.devices)
        if config.unfreeze != 0:
            check_resumable(options)
    except UserError as error:
        if isinstance(config.folds, str):
            raise UserError(f"With {config.folds} {name} held out: {error}") from None
        raise UserError(f"Fold {name}: {error}" if fold else str(error)) from None
    return job


def _start(config: CrossvalConfig, plans: list[Plan]) -> list[Plan]:
    """Mark the folder. Returns the plans in one W&B group, random because a folder's name may be an id."""
    file = config.out / FOLDS_FILE
    group = read_folds(config.out)["group"] if file.exists() else f"crossval-{secrets.token_hex(4)}"
    write_text(file, json.dumps({"folds": len(plans), "format": FOLDS_FORMAT, "group": group}) + "\n")
    return [
        replace(job, config=replace(job.config, wandb_group=config.wandb_group or group)) for job in plans
    ]


def _unfinished(plans: list[Plan], stop: Event) -> Iterator[Plan]:
    waiting = [job for job in plans if not Run(job.config.out).results_file.exists()]
    if done := len(plans) - len(waiting):
        say(f"{done} of {len(plans)} folds are already done")
    for job in waiting:
        if stop.is_set():
            raise Interrupted("Stopped between two folds: the same command carries on.")
        say(f"fold {job.config.fold} ({job.config.fold + 1} of {len(plans)})")
        yield job


def _on_one_encoder(job: tuple[CrossvalConfig, list[Plan]], world: World) -> Iterator[Metrics]:
    """All ranks compute a frozen encoder's features, once. The first then fits each fold's readout."""
    config, plans = job
    with ExitStack() as held:
        if world.is_main:
            held.enter_context(claimed(CROSSVAL, config.out))
            plans = _start(config, plans)
        say(f"computing the features of {plans[0].backbone}, once for all {len(plans)} folds")
        torch.manual_seed(config.seed)
        encoder = plans[0].backbone.build().to(world.device)
        rows = np.unique(np.concatenate([fold.task.rows("all") for fold in plans if fold.task]))
        found = torch.cat(list(cached_chunks(encoder, plans[0].shards, rows, world, symmetric=True)))

        def features(wanted: np.ndarray) -> torch.Tensor:
            return found[np.searchsorted(rows, wanted)]

        if world.is_main:
            for fold in _unfinished(plans, world.stop):
                with redirect_stdout(io.StringIO()):  # One fold's metrics say little.
                    second_stage(fold, encoder, features, world)
            report_out_of_fold(config, plans, (encoder, features))
    yield from ()


def _in_turn(config: CrossvalConfig, plans: list[Plan]) -> None:
    with claimed(CROSSVAL, config.out), stop_request() as stop:
        for job in _unfinished(_start(config, plans), stop):
            run_plan(job)
        report_out_of_fold(config, plans)


def _on_the_pool(config: CrossvalConfig, pool: Pool) -> pd.DataFrame:
    trials = [Trial(f"fold {job.config.fold}", job.config) for job in _start(config, pool.plans)]
    if causes := train_all(pool, trials):
        raise UserError(
            f"{counted(len(causes), 'fold')} failed, as log.txt in {min(causes)} shows: "
            "the same command tries again."
        )
    report_out_of_fold(config, pool.plans)
    return pd.DataFrame()
