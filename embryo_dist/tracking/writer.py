"""The child process that talks to W&B. It is sent metrics, and replies with sentences for the user.

Being apart from training, it can hang, crash or print without harm. When training is killed, its
channel closes, and it closes the run.
"""

import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from embryo_dist.distributed.child import Channel
from embryo_dist.distributed.signals import STOP
from embryo_dist.runs import validation_score

Message = dict[str, Any]

SECONDS_TO_CONNECT = 15.0
SECONDS_TO_UPLOAD = 45.0

# Given a cache folder, W&B would link its absolute path into each run.
ENVIRONMENT = {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": os.devnull}
# By default W&B records the host, user, command line, packages, git state, source and console.
PRIVATE = {
    "host": "node",
    "username": "user",
    "program": "embryo-dist",
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "sagemaker_disable": True,
    "symlink": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
AXES = {"roc/true_positive_rate": "roc/false_positive_rate", "calibration/observed": "calibration/predicted"}
"""The logged keys that are not plotted against `step`."""
HOW_TO_SYNC = "to upload it, run `wandb sync wandb/offline-run-*` in the run folder."


def main(parent: Channel) -> None:
    for number in STOP:  # Slurm signals every process of a job, and training still has metrics to send.
        signal.signal(number, signal.SIG_IGN)
    os.environ.pop("WANDB_SERVICE", None)
    os.environ.update(ENVIRONMENT)
    try:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            _serve(parent)
    except Exception as error:
        parent.send(f"W&B failed ({cause(error)}): metrics.jsonl still gets every line.")
        parent.send("failed")


def _serve(parent: Channel) -> None:
    import wandb  # noqa: F401 (now, while training starts)

    reachable = True  # Once it is not, a sweep's later trials do not wait for it again.
    for number, start in enumerate(parent):
        # W&B copies its folder's path into its logs, so it gets a link with a neutral name.
        link = Path(f"run{number}")
        link.symlink_to(start["folder"])
        run, notice = _open(start, link, reachable)
        parent.send(notice)
        reachable &= not (start["online"] and run.offline)
        _write(run, start["earlier"], iter(parent))
        parent.send("closed")


def cause(error: Exception) -> str:
    """The first sentence of an error: the rest is advice for those who call W&B themselves."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def _open(start: Message, folder: Path, reachable: bool) -> tuple[Any, str]:
    """The W&B run, and a sentence that says where it logs."""
    import wandb

    def init(**how: Any) -> Any:
        return wandb.init(
            dir=folder,
            config=start["options"],
            job_type="train",
            reinit="create_new",
            settings=wandb.Settings(
                **PRIVATE, init_timeout=SECONDS_TO_CONNECT, finish_timeout=SECONDS_TO_UPLOAD
            ),
            **{key: start[key] for key in ("name", "group", "project", "entity")},
            **how,
        )

    why = ""
    if start["online"] and reachable:
        try:
            run = init(mode="online", id=start["id"], resume="allow")
            return run, f"W&B: {run.url}"
        except wandb.Error as error:
            why = f" ({cause(error)})"
    # An offline run cannot be resumed, and two with one id overwrite each other on the server.
    run = init(mode="offline", id=f"{start['id']}-{secrets.token_hex(2)}")
    return run, f"W&B logs offline{why}: {HOW_TO_SYNC}"


def _write(run: Any, earlier: list[Message], attempt: Iterator[Message]) -> None:
    exit_code = 1
    try:
        # `step` is a field like any other: W&B's own counter drops what a resumed run repeats.
        run.define_metric("*", step_metric="step", step_sync=False)
        for key, axis in AXES.items():
            run.define_metric(key, step_metric=axis, summary="none")
        reached = run.summary.get("step", 0) if run.resumed else 0
        for metrics in earlier:
            if metrics["step"] >= reached:
                _log(run, metrics)
        for message in attempt:
            if "metrics" in message:
                _log(run, message["metrics"])
            elif "results" in message:
                _log_results(run, **message["results"])
                for file in filter(os.path.exists, message["files"]):
                    run.save(shutil.copy(file, run.dir), base_path=run.dir, policy="now")
            else:
                exit_code = message["exit_code"]
                break
    finally:
        run.finish(exit_code)


def _log(run: Any, metrics: Message) -> None:
    # The last `score` is what a sweep ranks by.
    score = validation_score(metrics) if metrics.get("kept") else None
    run.log({key: value for key, value in (metrics | {"score": score}).items() if value is not None})


def _log_results(run: Any, summary: Message, points: list[Message], confusion: str | None) -> None:
    import wandb

    for point in points:
        run.log(point)
    run.log(summary | ({"confusion_matrix": wandb.Html(confusion)} if confusion else {}))
