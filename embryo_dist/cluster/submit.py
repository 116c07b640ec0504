"""`submit`: check a command, then run it as a Slurm job."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from embryo_dist.cluster import slurm
from embryo_dist.cluster.script import job_script, log_folder
from embryo_dist.config.cluster import Profile, SubmitConfig
from embryo_dist.config.commands import parse
from embryo_dist.config.study import StudyConfig
from embryo_dist.config.sweep import SweepConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import CrossvalConfig, ManyRuns
from embryo_dist.errors import UserError
from embryo_dist.runs import find_models
from embryo_dist.terminal import say

SEVERAL_NODES = ("train", "crossval", "sweep", "study", "doctor")


@dataclasses.dataclass(frozen=True)
class Job:
    script: str
    number: int | None = None
    """Slurm's id for it. A dry run has none, and no log."""
    log: Path | None = None


def submit(config: SubmitConfig) -> Job:
    """Queue `config.command`, once all that can be checked from this node has been."""
    if not config.command or config.command[0] == "submit":
        raise UserError("Put the command to run after `--`, as in `submit -- train --data SHARDS --out RUN`.")
    profile = config.profile()
    name, options = parse(config.command)
    if (profile.nodes or 1) > 1 and name not in SEVERAL_NODES:
        raise UserError(f"{name} runs on one node: add --nodes 1.")
    if not (config.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here: submit from a Slurm login node, or run the command itself.")
    script = job_script(name, _checked(options, profile), profile)
    if config.dry_run:
        print(script, end="")
        return Job(script)

    logs = log_folder(options)
    logs.mkdir(parents=True, exist_ok=True)
    number = slurm.queue(script)
    log = logs / f"{number}.log"
    say(f"queued job {number} (nodes: {profile.nodes or 1}, GPUs on each: {profile.gpus or 0}); log: {log}")
    if config.wait:
        try:
            slurm.follow(number, log)
        except KeyboardInterrupt:
            say(f"job {number} carries on: `scancel {number}` ends it")
            raise
    return Job(script, number, log)


def _checked(options: Any, profile: Profile) -> Any:
    """The options that the job will run with. Planning a training also fetches its pretrained weights."""
    if not isinstance(options, TrainConfig):
        _check_inputs(options)
        return options
    devices = options.ranks if isinstance(options, ManyRuns) else options.devices or profile.gpus or 1
    if profile.gpus and devices > profile.gpus:
        raise UserError(
            f"--devices {devices} needs as many GPUs on a node: raise --gpus from {profile.gpus}."
        )
    from embryo_dist.training.plan import plan

    if not isinstance(options, ManyRuns):
        ranks = devices * (profile.nodes or 1)
        return plan(dataclasses.replace(options, devices=devices), ranks=ranks).config
    from embryo_dist.tune.start import check_extra
    from embryo_dist.tune.study import check_study
    from embryo_dist.tune.sweep import check_sweep

    if isinstance(options, CrossvalConfig):
        from embryo_dist.tune.crossval import check_crossval, needs_ray

        if needs_ray(options, profile.nodes or 1, profile.gpus or 0) and not profile.container:
            check_extra()
        check_crossval(options)
        return options
    if not profile.container:  # An image has packages of its own.
        check_extra()
    if isinstance(options, SweepConfig):
        check_sweep(options)
    elif isinstance(options, StudyConfig):
        check_study(options)
    return options


def _check_inputs(options: Any) -> None:
    """What the commands that do not train read: runs, shards and images."""
    values = vars(options)
    for path in filter(None, [*values.get("runs", ()), *map(values.get, ["run", "images", "labels"])]):
        path.stat()
    for folder in filter(Path.is_dir, values.get("runs", ())):
        find_models(folder)
    for location in filter(None, map(values.get, ["data", "shards"])):
        from embryo_dist.shards.reading import open_shards

        open_shards(location)
