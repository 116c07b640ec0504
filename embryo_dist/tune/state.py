"""sweep.json: which trials a sweep has begun and how each ended. Their scores are in their run folders."""

import dataclasses
import json
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from embryo_dist.config.schema import flag, to_values
from embryo_dist.config.tune import RECIPE, SweepConfig
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.runs import Run


@dataclass
class Entry:
    values: dict[str, Any]
    status: str = "running"
    cause: str = ""

    @property
    def ended(self) -> bool:
        """A failed trial has not: running the sweep again gives it another try."""
        return self.status in ("finished", "pruned")


@dataclass
class SweepState:
    folder: Path
    settings: dict[str, Any]
    group: str
    """Random, because the folder's name may identify someone and this goes to W&B."""
    entries: list[Entry]

    @classmethod
    def open(cls, config: SweepConfig, fingerprint: str) -> Self:
        """The ledger in `config.out`, or a new one. It is refused if it is of a different sweep.

        The batch, and the defaults that follow it, are checked against the trials themselves.
        """
        recipe = to_values(config.training({}))
        settings = {
            **{flag(name): recipe[name] for name in RECIPE if name not in ("batch_size", "lr", "patience")},
            "--search": config.search,
            "--prune": config.prune,
            "space": json.loads(json.dumps(config.axes, default=to_values)),
            "set of shards": fingerprint,
        }
        file = config.out / "sweep.json"
        if not file.exists():
            return cls(config.out, settings, f"sweep-{secrets.token_hex(4)}", [])
        saved = json.loads(file.read_text())
        for name, value in settings.items():
            if saved["settings"].get(name) != value:
                raise UserError(
                    f"{config.out} holds a sweep with another {name}: "
                    "repeat its options, or choose another --out."
                )
        return cls(config.out, settings, saved["group"], [Entry(**entry) for entry in saved["trials"]])

    @property
    def ended(self) -> list[int]:
        return [number for number, entry in enumerate(self.entries, 1) if entry.ended]

    def save(self) -> None:
        trials = [dataclasses.asdict(entry) for entry in self.entries]
        saved = {"settings": self.settings, "group": self.group, "trials": trials}
        write_text(self.folder / "sweep.json", json.dumps(saved, indent=1) + "\n")

    def run(self, number: int) -> Run:
        """Trials count from 1."""
        return Run(self.folder / "trials" / f"{number:03}")
