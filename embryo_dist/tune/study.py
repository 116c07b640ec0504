"""`study`: a declared set of runs, some starting from others, each repeated over seeds."""

import hashlib
from dataclasses import replace
from pathlib import Path

import pandas as pd

from embryo_dist.config.study import StudyConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.outputs import STUDY, check_output
from embryo_dist.runs import Run
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.tune.pages.study_page import write_tables
from embryo_dist.tune.pool import Pool
from embryo_dist.tune.start import check_resumable, keeping_positive, run_on_head
from embryo_dist.tune.train_all import train_all
from embryo_dist.tune.trial import Trial


def study(config: StudyConfig) -> pd.DataFrame:
    """Train whichever of the study's runs are not done, and tabulate them all. Returns tables.csv."""
    return run_on_head(config, STUDY, check_study, _study)


def check_study(config: StudyConfig) -> list[Plan]:
    """Find its mistakes, fetch its weights, and write nothing. Returns the plans of `config.samples()`."""
    check_output(STUDY, config.out, [config.data])
    trials = _trials(config)
    plans = [
        _planned(config, name, replace(sample, positive=trials[name, config.seed].config.positive))
        for name, sample in zip(config.kept, config.samples(), strict=True)
    ]
    for trial in _distinct(trials):
        check_resumable(trial.config)
    return plans


def _study(config: StudyConfig, pool: Pool) -> pd.DataFrame:
    if config.left_out:
        say(f"left out, because they contradict an option that you gave: {', '.join(config.left_out)}")
    trials = _trials(config)
    return _finalize(config, trials, train_all(pool, _distinct(trials)), pool.notes)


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

    def question(name: str) -> object:
        options = config.training(config.kept[name])
        return options.task, options.positive, options.order, options.numeric, options.where, options.transfer

    questions = {name: question(name) for name in config.kept}
    trials = {}
    for repeat in config.repeats:
        seed = repeat["seed"]
        for name, values in config.kept.items():
            start = {"init": folder(parent, seed)} if (parent := config.parent(name)) else {}
            options = config.training(
                {"wandb_group": group, **values, **start, **repeat, "out": folder(name, seed)}
            )
            alike = (folder(other, seed).parent for other in questions if questions[other] == questions[name])
            options = keeping_positive(options, options.out.parent, *alike)
            title = f"{first_named[name]} (seed {seed})"
            trials[name, seed] = Trial(title, options, encoder_only=first_named[name] not in finished)
    return trials


def _distinct(trials: dict[tuple[str, int], Trial]) -> list[Trial]:
    return list({trial.title: trial for trial in trials.values()}.values())


def _finalize(
    config: StudyConfig, trials: dict[tuple[str, int], Trial], causes: dict[Path, str], notes: list[str]
) -> pd.DataFrame:
    listing = pd.DataFrame([
        {
            "run": name,
            "seed": seed,
            "status": "finished" if trial.done else "failed",
            "cause": causes.get(trial.config.out, ""),
            "folder": str(trial.config.out.relative_to(config.out)),
        }
        for (name, seed), trial in trials.items()
    ])  # fmt: skip
    write_table(listing, config.out / "runs.csv")
    runs = {key: Run(trial.config.out) for key, trial in trials.items() if trial.done}
    tables = write_tables(config, runs, listing[listing["status"] == "failed"], notes)
    say(f"wrote tables.csv, runs.csv and report.html in {config.out}")
    if causes:
        raise UserError(
            f"The tables lack {counted(len(causes), 'run')} that failed, as runs.csv lists: "
            "the same command tries again."
        )
    return tables
