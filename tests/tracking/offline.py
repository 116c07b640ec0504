"""Read offline runs back with W&B's own decoder."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Attempt:
    run: dict
    history: list
    summary: dict
    exit_code: int | None

    @property
    def config(self):
        return self.run["config"]["update"]

    def series(self, key):
        return [row[key] for row in self.history if key in row]


def attempts(folder):
    """Oldest first."""
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda log: log.stat().st_mtime_ns)
    return [_decode(log) for log in logs]


def _decode(log):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", log]
    environment = os.environ | {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    decoded = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    records = [json.loads(line) for line in decoded.splitlines()]

    def all_of(kind):
        return [record[kind] for record in records if record["type"] == kind]

    return Attempt(
        run=all_of("run")[0],
        history=[row["item"] for row in all_of("history")],
        summary={
            key: value for change in all_of("summary") for key, value in change.get("update", {}).items()
        },
        exit_code=next((ending["exit_code"] for ending in all_of("exit")), None),
    )


def every_byte(folder):
    """The names, link targets and contents under a folder."""
    found = b""
    for path in folder.rglob("*"):
        found += os.fsencode(path.relative_to(folder))
        if path.is_symlink():
            found += os.fsencode(path.readlink())
        elif path.is_file():
            found += path.read_bytes()
    return found
