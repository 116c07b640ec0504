"""`crossval`: one run for each fold of patients, and one report on what each predicts of its own fold."""

import io
import json
import secrets
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.tune import CrossvalConfig
from embryo_dist.data.folds import ASIDE, fold_names
from embryo_dist.data.task import choose_task
from embryo_dist.distributed.launch import Metrics, count_devices, count_ranks, launch, on_main_node
from embryo_dist.distributed.world import World, alone
from embryo_dist.errors import UserError
from embryo_dist.evaluation.blind import SEEN
from embryo_dist.evaluation.checks import check_report_options
from embryo_dist.evaluation.selection import Selection
from embryo_dist.files import write_text
from embryo_dist.inference.ensemble import mean_targets, open_models
from embryo_dist.models.feature_cache import cache_for_now, cached_chunks, cached_features
from embryo_dist.outputs import CROSSVAL, check_output, claimed
from embryo_dist.reports.inputs import OUT_OF_FOLD, ReportInputs
from embryo_dist.reports.report import PageNotDrawn, write_report
from embryo_dist.runs import FOLDS_FILE, Run, find_models, fold_folder
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import from_table
from embryo_dist.terminal import counted, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.train import run_plan
from embryo_dist.tune.devices import this_machine
from embryo_dist.tune.pool import Pool
from embryo_dist.tune.start import run_on_head
from embryo_dist.tune.train_all import train_all
from embryo_dist.tune.trial import Trial

FORMAT = 1
DEALT = [*SPLITS, ASIDE, SEEN]


def crossval(config: CrossvalConfig) -> dict[str, Any]:
    """Train whichever folds are not done, and report on them all. Returns what results.json holds."""
    if needs_ray(config, count_ranks(1), this_machine().gpus):
        run_on_head(config, CROSSVAL, check_crossval, _on_the_pool)
    else:
        plans = check_crossval(config)
        with claimed(CROSSVAL, config.out), cache_for_now(config.out / ".features"):
            _in_turn(config, plans)
            _report(config, plans)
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
    task = choose_task(open_shards(config.data), config, frozen=True)
    check_report_options(task.shards, config)
    samples = task.shards.samples
    usual: dict[str, Any] = {"subgroups": (), "against": (), "aggregate": None}
    if config.unfreeze == 0:  # It has no steps to share out, or to log.
        usual |= {"devices": 1, "wandb": "disabled"}
    plans = []
    for fold, name in enumerate(fold_names(samples[samples["split"].isin(DEALT)], config)):
        options = config.training(usual | {"fold": fold, "out": fold_folder(config.out, fold)})
        try:
            plans.append(plan(options, ranks=options.devices))
        except UserError as error:
            raise UserError(f"Fold {name}: {error}" if fold else str(error)) from None
    if len({tuple(map(str, job.card.targets)) for job in plans}) > 1:
        raise UserError(
            "The folds have different classes: merge the rarest when building the shards, or use --where."
        )
    return plans


def _start(config: CrossvalConfig, plans: list[Plan]) -> str:
    """Mark the folder. Returns the folds' W&B group, random because a folder's name may be an id."""
    if not (file := config.out / FOLDS_FILE).exists():
        saved = {"folds": len(plans), "format": FORMAT, "group": f"crossval-{secrets.token_hex(4)}"}
        write_text(file, json.dumps(saved) + "\n")
    return config.wandb_group or str(json.loads(file.read_text())["group"])


def _in_turn(config: CrossvalConfig, plans: list[Plan]) -> None:
    group, frozen = _start(config, plans), config.unfreeze == 0
    waiting = [job for job in plans if not Run(job.config.out).results_file.exists()]
    say(f"{counted(len(plans), 'fold')}, of which {len(plans) - len(waiting)} are done")
    if frozen and waiting:
        say(f"computing the features of {plans[0].backbone}, once for all folds")
        list(launch(_fill_cache, plans[0], count_devices(config.devices)))
    for job in waiting:
        say(f"fold {job.config.fold + 1}/{len(plans)}")
        with redirect_stdout(io.StringIO()) if frozen else nullcontext():
            run_plan(replace(job, config=replace(job.config, wandb_group=group)))


def _fill_cache(job: Plan, world: World) -> Iterator[Metrics]:
    assert job.task
    encoder = job.backbone.build().to(world.device)
    for _ in cached_chunks(encoder, job.shards, job.task.rows("all"), world, symmetric=True):
        pass
    yield from ()


def _on_the_pool(config: CrossvalConfig, pool: Pool) -> pd.DataFrame:
    group = _start(config, pool.plans)
    trials = [
        Trial(f"fold {job.config.fold + 1}/{len(pool.plans)}", replace(job.config, wandb_group=group))
        for job in pool.plans
    ]
    if causes := train_all(pool, trials):
        raise UserError(
            f"{counted(len(causes), 'fold')} failed, as log.txt in {min(causes)} shows: "
            "the same command tries again."
        )
    _report(config, pool.plans)
    return pd.DataFrame()


def _report(config: CrossvalConfig, plans: list[Plan]) -> None:
    sources, task = find_models(config.out), plans[0].task
    assert task
    runs, everyone = [Run(job.config.out) for job in plans], task.shards.samples
    names = fold_names(everyone[everyone["split"].isin(DEALT)], config)
    table = pd.concat(
        read_table(run.predictions_file).query("split == 'test'").assign(fold_=name)
        for name, run in zip(names, runs, strict=True)
    )
    # An embryo has one row at the task's time.
    timed = everyone if task.hpi is None else everyone[everyone["hpi"] == task.hpi]
    table = table.set_axis(timed.index[pd.Index(timed["embryo"]).get_indexer(table["embryo"])]).sort_index()
    unlabelled = (everyone[[target.name for target in task.targets]] == "").all(axis=1)
    pooled = np.where(everyone.index.isin(table.index) | unlabelled, OUT_OF_FOLD, SEEN)
    task = task.with_split(everyone["split"].mask(everyone["split"].isin(DEALT), pooled))
    samples = task.samples(table.index.to_numpy()).assign(fold_=pd.Categorical(table["fold_"], names))

    world = alone()
    models = open_models(sources, world.device)
    targets = mean_targets([model.card for model in models])
    features = None
    if config.unfreeze == 0:
        features = cached_features(
            models[0].encoder, task.shards, table.index.to_numpy(), world, symmetric=True
        )
    counts = [run.results()["outliers"] for run in runs]
    notes = tuple(dict.fromkeys(note for job in plans for note in job.notes))
    inputs = ReportInputs(
        [Selection(source, task, OUT_OF_FOLD, notes) for source in sources],
        models,
        [replace(scores, samples=samples) for scores in from_table(targets, table)],
        None,
        features,
        sum(count["embryos"] for count in counts) if all(counts) else None,
    )
    try:
        write_report(inputs, config, config.out)
    except PageNotDrawn as error:
        say(str(error))
