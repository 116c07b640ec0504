"""Talking to Slurm through its own commands."""

import itertools
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from embryo_dist.errors import UserError
from embryo_dist.terminal import say

SECONDS_BETWEEN_LOOKS = 0.5
MOST_SECONDS_BETWEEN_QUERIES = 30.0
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


def is_configured() -> bool:
    """Whether Slurm's commands know their controller. If not, they ask DNS for one."""
    prefix = Path(shutil.which("sbatch") or "/").resolve().parent.parent
    folders = "/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", prefix / "etc"
    named = os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER")
    return bool(named) or any(Path(folder, "slurm.conf").is_file() for folder in folders)


def ask(*command: str, script: str | None = None, seconds: float | None = None) -> str:
    """What one of Slurm's commands prints."""
    try:
        done = subprocess.run(
            command, input=script, env=_environment(), capture_output=True, encoding="utf-8", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"Slurm's controller did not answer {command[0]} in {seconds} s.") from None
    if done.returncode:
        causes = [line.rpartition("error: ")[2].rstrip(".") for line in done.stderr.splitlines()]
        raise UserError(f"Slurm's {command[0]} says: {'; '.join(causes)}.")
    return done.stdout.strip()


def _environment() -> dict[str, str]:
    """Without the variables of any job that we are in, which the new job's srun would take for its own."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLURM_") or name.startswith(("SLURM_CONF", "SLURM_JWT"))
    }


def queue(script: str) -> int:
    """The directives are given as flags too: SBATCH_PARTITION and the like override those in a script."""
    directives = itertools.takewhile(lambda line: line.startswith("#SBATCH"), script.splitlines()[1:])
    flags = [shlex.split(line)[1] for line in directives]
    return int(ask("sbatch", "--parsable", *flags, script=script).partition(";")[0])


def follow(job: int, log: Path) -> None:
    """Show the job's log until it ends, through any requeues. Raise JobFailed unless it ended well."""
    shown, last_state, started = 0, "", time.monotonic()
    while True:
        state, code, reason = _status(job)
        if state == "PENDING" and last_state != state:
            say(f"job {job} is waiting{'' if reason == 'None' else f' ({reason})'}")
        last_state = state
        shown += _show(log, shown)
        if state in ENDED:
            break
        # Everyone shares the controller, so it is asked less and less often. The log costs nothing.
        pause = min((time.monotonic() - started) / 20, MOST_SECONDS_BETWEEN_QUERIES)
        for _ in range(1 + int(pause / SECONDS_BETWEEN_LOOKS)):
            time.sleep(SECONDS_BETWEEN_LOOKS)
            shown += _show(log, shown)
    if state != "COMPLETED":
        raise JobFailed(f"Job {job} ended as {state}: its log is {log}.", _exit_status(code) or 1)


def _exit_status(code: str) -> int:
    """As a shell gives it. Slurm prints STATUS:SIGNAL from 23.02, and before that the number from wait()."""
    status, number = map(int, code.split(":")) if ":" in code else divmod(int(code), 256)
    return 128 + number % 128 if number else status


def _status(job: int) -> list[str]:
    """Its state, exit code and reason. A busy controller times out now and then, so it is asked again."""
    fields = "--Format=State:30,exit_code:12,Reason:200"
    deadline = time.monotonic() + LOST_PATIENCE_SECONDS
    while True:
        try:
            return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", fields).split(None, 2)
        except UserError as error:
            if "Invalid job id" in str(error) or time.monotonic() > deadline:
                raise UserError(f"Job {job} can no longer be followed, so see its log. {error}") from None
            time.sleep(MOST_SECONDS_BETWEEN_QUERIES)


def _show(log: Path, start: int) -> int:
    """Print the whole lines of `log` from byte `start`, and count their bytes."""
    if not log.exists():
        return 0
    with log.open("rb") as file:
        file.seek(start)
        text = file.read()
    lines = text[: text.rfind(b"\n") + 1]
    print(lines.decode(errors="replace"), end="", flush=True)
    return len(lines)
