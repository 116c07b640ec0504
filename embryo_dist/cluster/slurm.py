"""Talking to Slurm through its own commands."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from embryo_dist.errors import UserError
from embryo_dist.terminal import say

SECONDS_BETWEEN_QUERIES = 2.0
LOST_PATIENCE_SECONDS = 600.0
ENDED = frozenset({
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED",
    "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE",
})  # fmt: skip


class JobFailed(UserError):
    """Carries the job's own exit status."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here: submit from a Slurm login node, or run the command itself.")


def ask(*command: str, script: str | None = None, seconds: float | None = None) -> str:
    """What one of Slurm's commands prints."""
    try:
        done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise UserError(f"Slurm's controller did not answer {command[0]} in {seconds} s.") from None
    if done.returncode:
        causes = [line.rpartition("error: ")[2].rstrip(".") for line in done.stderr.splitlines()]
        raise UserError(f"Slurm's {command[0]} says: {'; '.join(causes)}.")
    return done.stdout.strip()


def queue(script: str) -> int:
    return int(ask("sbatch", "--parsable", script=script).partition(";")[0])


def follow(job: int, log: Path) -> None:
    """Show the job's log until it ends, through any requeues. Raise JobFailed unless it ended well."""
    shown, last_state = 0, ""
    while True:
        state, code, reason = _status(job)
        shown += _show(log, shown)
        if state in ENDED:
            break
        if state == "PENDING" and last_state != state:
            say(f"job {job} is waiting{'' if reason == 'None' else f' ({reason})'}")
        last_state = state
        time.sleep(SECONDS_BETWEEN_QUERIES)
    if state != "COMPLETED":
        status = os.waitstatus_to_exitcode(int(code))
        raise JobFailed(
            f"Job {job} ended as {state}: its log is {log}.", 128 - status if status < 0 else status or 1
        )


def _status(job: int) -> list[str]:
    """Its state, wait status and reason. A busy controller times out now and then, so it is asked again."""
    fields = "--Format=State:30,exit_code:12,Reason:200"
    deadline = time.monotonic() + LOST_PATIENCE_SECONDS
    while True:
        try:
            return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", fields).split(None, 2)
        except UserError as error:
            if "Invalid job id" in str(error) or time.monotonic() > deadline:
                raise UserError(f"Job {job} can no longer be followed, so see its log. {error}") from None
            time.sleep(SECONDS_BETWEEN_QUERIES)


def _show(log: Path, start: int) -> int:
    """Print the whole lines of `log` from byte `start`, and count their bytes."""
    if not log.exists():
        return 0
    with log.open("rb") as file:
        file.seek(start)
        text = file.read()
    lines = text[: text.rfind(b"\n") + 1]
    sys.stdout.write(lines.decode(errors="replace"))
    sys.stdout.flush()
    return len(lines)
