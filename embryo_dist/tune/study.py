"""`study`: a declared set of runs, some starting from others, each repeated over seeds."""

import hashlib
import socket
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pandas as pd

from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import StudyConfig
from embryo_dist.distributed.launch import on_leading_node
from embryo_dist.errors import UserError
from embryo_dist.files import locked, write_text
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.terminal import Progress, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.tune import nodes
from embryo_dist.tune.pool import check_start, run_trials, views_a_compilation
from embryo_dist.tune.study_page import write_tables
from embryo_dist.tune.trial import Trial
from embryo_dist.tune.words import counted

ENCODER_TRAINED = "encoder.done"
"""In the folder of a run that only validation tables use, and that therefore has no results.json."""


def study(config: StudyConfig) -> pd.DataFrame:
    """Train whichever of the study's runs are not done, and tabulate them all. Returns tables.csv."""
    if not on_leading_node():
        nodes.follow(config.out)
        return pd.DataFrame()
    with nodes.followers() as followers:
        check_start(config, "a study")
        plans = [_planned(config, *each) for each in zip(config.kept, config.samples(), strict=True)]
        trials = _trials(config)
        distinct = list({trial.config.out: trial for trial in trials.values()}.values())
        for trial in distinct:
            if Run(trial.config.out).config_file.exists():
                plan(trial.config, ranks=trial.config.devices)  # Refuses a run that was made differently.
        if left_out := [name for name in config.runs if name not in config.kept]:
            say(f"left out, because they contradict an option that you gave: {', '.join(left_out)}")
        with locked(config.out):
            causes = _train(config, distinct, plans, followers)
            return _conclude(config, trials, causes, plans[0].shards.manifest)


def _planned(config: StudyConfig, name: str, sample: TrainConfig) -> Plan:
    try:
        job = plan(sample, ranks=sample.devices)
    except UserError as error:
        raise UserError(f"Run {name}: {error}") from None
    for title, table in config.tables.items():
        if name in table.runs and not (job.task and len(job.task.rows(table.split))):
            raise UserError(
                f"Run {name} has no labelled {table.split} split for {title}: label more embryos."
            )
    return job


def _trials(config: StudyConfig) -> dict[tuple[str, int], Trial]:
    """By name and seed, a seed at a time. Names whose options are equal share one run."""
    first_named: dict[str, str] = {}
    recipes: dict[str, str] = {}
    for name, values in config.kept.items():
        parent = config.parent(name)
        recipe = config.training(values | ({"init": first_named[parent]} if parent else {}))
        first_named[name] = recipes.setdefault(repr(recipe), name)
    listed = {
        split: {name for table in config.tables.values() if table.split == split for name in table.runs}
        for split in ("val", "test")
    }
    parents = set(map(config.parent, config.kept))
    finished = {
        first_named[name]
        for name in config.kept
        if name in listed["test"] | parents or name not in listed["val"]
    }
    group = config.wandb_group or f"study-{hashlib.sha256(bytes(config.out)).hexdigest()[:8]}"

    def folder(name: str, seed: int) -> Path:
        return config.out / "runs" / first_named[name] / f"seed-{seed}"

    trials = {}
    for repeat in config.repeats:
        seed = repeat["seed"]
        for name, values in config.kept.items():
            start = {"init": folder(parent, seed)} if (parent := config.parent(name)) else {}
            options = config.training(
                {"wandb_group": group, **values, **start, **repeat, "out": folder(name, seed)}
            )
            trials[name, seed] = Trial(options, finish=first_named[name] in finished)
    return trials


def _done(trial: Trial) -> bool:
    folder = trial.config.out
    return Run(folder).results_file.exists() or (not trial.finish and (folder / ENCODER_TRAINED).exists())


def _train(
    config: StudyConfig, trials: list[Trial], plans: list[Plan], followers: list[socket.socket]
) -> dict[Path, str]:
    """Returns why each run that failed did, by its folder."""
    waiting = [trial for trial in trials if not _done(trial)]
    unfinished = {trial.config.out for trial in waiting}
    causes: dict[Path, str] = {}
    if not waiting:
        say(f"all {len(trials)} runs are already done")
        return causes
    say(f"{len(trials)} runs, of which {len(trials) - len(waiting)} are already done")

    def title(trial: Trial) -> str:
        return f"{trial.config.out.parent.name}, seed {trial.config.seed},"

    def ready() -> Iterator[Trial | None]:
        while waiting:
            trial = next((trial for trial in waiting if trial.config.init not in unfinished), None)
            if trial:
                waiting.remove(trial)
                if trial.config.init in causes:
                    causes[trial.config.out] = "The run that it starts from failed."
                    unfinished.remove(trial.config.out)
                    continue
                say(f"{title(trial)} starts")
            yield trial

    with (
        closing(run_trials(config, followers, ready(), views_a_compilation(plans, len(waiting)))) as outcomes,
        Progress("runs ended", len(trials), len(trials) - len(waiting)) as progress,
    ):
        for outcome in outcomes:
            folder = outcome.trial.config.out
            unfinished.remove(folder)
            if outcome.status == "failed":
                causes[folder] = outcome.cause
            elif not outcome.trial.finish:
                write_text(folder / ENCODER_TRAINED, "")
            say(f"{title(outcome.trial)} {outcome.status}{outcome.cause and ': '}{outcome.cause}")
            progress.advance()
    return causes


def _conclude(
    config: StudyConfig, trials: dict[tuple[str, int], Trial], causes: dict[Path, str], manifest: Manifest
) -> pd.DataFrame:
    listing = pd.DataFrame([
        {
            "run": name,
            "seed": seed,
            "status": "finished" if _done(trial) else "failed",
            "cause": causes.get(trial.config.out, ""),
            "folder": str(trial.config.out.relative_to(config.out)),
        }
        for (name, seed), trial in trials.items()
    ])  # fmt: skip
    write_table(listing, config.out / "runs.csv")
    runs = {key: Run(trial.config.out) for key, trial in trials.items() if _done(trial)}
    tables = write_tables(config, runs, listing[listing["status"] == "failed"], manifest)
    say(f"wrote tables.csv, runs.csv and report.html in {config.out}")
    if causes:
        raise UserError(
            f"The tables lack {counted(len(causes), 'run')} that failed, as runs.csv lists: "
            "the same command tries again."
        )
    return tables
