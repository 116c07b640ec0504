"""The process that talks to W&B: JSON messages in on stdin, sentences for the user out on stdout.

Being apart from training, it can hang, crash or print without harm. When training is killed, it
sees its input end and closes the run.
"""

import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]

REPLIES = 3  # A file descriptor.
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


def main() -> None:
    # Slurm signals every process of a job, and training still has lines to send after that.
    for warning in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(warning, signal.SIG_IGN)
    # Whatever W&B or its service prints must not pass for a reply.
    os.dup2(1, REPLIES, inheritable=False)
    os.dup2(2, 1)
    os.environ.pop("WANDB_SERVICE", None)
    os.environ.update(ENVIRONMENT)
    messages = (json.loads(line) for line in sys.stdin if line.endswith("\n"))  # A kill can cut the last.
    try:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            _serve(messages)
    except Exception as error:
        _reply(outcome="failed", say=f"W&B failed ({cause(error)}): metrics.jsonl still gets every line.")


def _serve(messages: Iterator[Message]) -> None:
    import wandb  # noqa: F401 (now, while training starts)

    reachable = True  # Once it is not, a sweep's later trials do not wait for it again.
    for number, opening in enumerate(messages):
        start = opening["start"]
        # W&B copies its folder's path into its logs, so it gets a link with a neutral name.
        link = Path(f"run{number}")
        link.symlink_to(start["folder"])
        run = _open(start, link, reachable)
        reachable &= not (start["online"] and run.offline)
        _write(run, start["earlier"], _until_finish(messages))
        _reply(outcome="closed")


def _until_finish(messages: Iterator[Message]) -> Iterator[Message]:
    for message in messages:
        yield message
        if "finish" in message:
            return


def _reply(**message: object) -> None:
    with suppress(BrokenPipeError):
        os.write(REPLIES, f"{json.dumps(message)}\n".encode())


def cause(error: Exception) -> str:
    """The first sentence of an error: the rest is advice for those who call W&B themselves."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def _open(start: Message, folder: Path, reachable: bool) -> Any:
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
            _reply(say=f"W&B: {run.url}")
            return run
        except wandb.Error as error:
            why = f" ({cause(error)})"
    # An offline run cannot be resumed, and two with one id overwrite each other on the server.
    run = init(mode="offline", id=f"{start['id']}-{secrets.token_hex(2)}")
    _reply(say=f"W&B logs offline{why}: {HOW_TO_SYNC}")
    return run


def _write(run: Any, earlier: list[Message], attempt: Iterator[Message]) -> None:
    exit_code = 1
    try:
        # `step` is a field like any other: W&B's own counter drops what a resumed run repeats.
        run.define_metric("*", step_metric="step", step_sync=False)
        for key, axis in AXES.items():
            run.define_metric(key, step_metric=axis, summary="none")
        reached = run.summary.get("step", 0) if run.resumed else 0
        for line in earlier:
            if line["step"] >= reached:
                _log(run, line)
        for message in attempt:
            if "line" in message:
                _log(run, message["line"])
            elif "figures" in message:
                _log_figures(run, **message["figures"])
                for file in filter(os.path.exists, message["files"]):
                    run.save(shutil.copy(file, run.dir), base_path=run.dir, policy="now")
            else:
                exit_code = message["finish"]
    finally:
        run.finish(exit_code)


def _log(run: Any, line: Message) -> None:
    score = line["val_auc"] if line.get("kept") else None  # Its last value is what a sweep ranks by.
    run.log({key: value for key, value in (line | {"score": score}).items() if value is not None})


def _log_figures(run: Any, summary: Message, points: list[Message], confusion: str | None) -> None:
    import wandb

    for point in points:
        run.log(point)
    run.log(summary | ({"confusion_matrix": wandb.Html(confusion)} if confusion else {}))


if __name__ == "__main__":
    main()
