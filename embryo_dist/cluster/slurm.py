"""Talking to Slurm through its own commands."""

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
    shown, last_state, last_answer = 0, "", time.monotonic()
    while True:
        try:
            fields = "--Format=State:30,exit_code:12,Reason:200"
            state, code, reason = ask("squeue", "--noheader", "--states=all", f"--jobs={job}", fields).split(
                None, 2
            )
            last_answer = time.monotonic()
        except UserError:  # A busy controller times out now and then.
            if time.monotonic() - last_answer > LOST_PATIENCE_SECONDS:
                raise
            time.sleep(SECONDS_BETWEEN_QUERIES)
            continue
        shown += _show(log, shown)
        if state in ENDED:
            break
        if state == "PENDING" != last_state:
            say(f"Job {job} is waiting{'' if reason == 'None' else f' ({reason})'}.")
        last_state = state
        time.sleep(SECONDS_BETWEEN_QUERIES)
    if state != "COMPLETED":
        status, signal = divmod(int(code), 256)  # As wait(2) gives them.
        raise JobFailed(
            f"Job {job} ended as {state}: its log is {log}.", 128 + signal if signal else status or 1
        )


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
