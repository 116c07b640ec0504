"""sweep.json: what a sweep searches, which trials it has started, and how each ended.

The trials' options and scores are in their run folders.
"""

import json
import secrets
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter

from embryo_dist.config.schema import to_values
from embryo_dist.config.sweep import Search, SweepConfig
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.runs import Run

FORMAT = 2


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
    folder: Annotated[Path, Field(exclude=True)]
    settings: Search
    shards: str
    """Their fingerprint."""
    group: str
    """Random, because the folder's name may identify someone and this goes to W&B."""
    defaults: dict[str, Any]
    """Defaults of the release that started the sweep, which its later trials keep."""
    trials: list[Entry]

    @classmethod
    def open(cls, config: SweepConfig, shards: str) -> Self:
        """The state in `config.out`, or a new one. It is refused if it is of a different search."""
        settings = {field.name: getattr(config, field.name) for field in fields(Search)}
        settings["space"] = json.loads(json.dumps(config.axes, default=to_values))
        if not (config.out / "sweep.json").exists():
            return cls(config.out, Search(**settings), shards, f"sweep-{secrets.token_hex(4)}", {}, [])
        state = cls.read(config.out)
        changed = [name for name, value in settings.items() if getattr(state.settings, name) != value]
        if changed or state.shards != shards:
            what = f"another `{changed[0]}`" if changed else "other shards"
            raise UserError(
                f"{config.out} holds a sweep with {what}: repeat its options, or choose another --out."
            )
        return state

    @classmethod
    def read(cls, folder: Path) -> Self:
        file = folder / "sweep.json"
        try:
            saved = json.loads(file.read_text())
            if saved.get("format", 1) > FORMAT:
                raise UserError(f"{file} is a sweep of format {saved['format']}: upgrade embryo-dist.")
            saved = saved if "format" in saved else _from_format_1(saved, folder)
            return TypeAdapter(cls).validate_python(saved | {"folder": folder})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{file} is damaged: restore it, or choose another --out.") from None

    @property
    def ended(self) -> list[int]:
        return [number for number, entry in enumerate(self.trials, 1) if entry.ended]

    def save(self) -> None:
        saved = {"format": FORMAT} | to_values(self)
        write_text(self.folder / "sweep.json", json.dumps(saved, indent=1) + "\n")

    def run(self, number: int) -> Run:
        """Trials count from 1."""
        return Run(self.folder / "trials" / f"{number:03}")


def _from_format_1(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """As 0.2.0 and 0.3.0 wrote it. Only 0.2.0 has `--patience`: its defaults did not follow the batch."""
    old, defaults = saved["settings"], {}
    if "--patience" in old:
        defaults["patience"] = old["--patience"]
        first = next(folder.glob("trials/*/config.yaml"), None)
        if first and not {"lr", "backbone", "pretrained", "init"} & set(old["space"]):  # One rate for all.
            defaults["lr"] = Run(first.parent).config().lr
    settings = {"space": old["space"], "search": old["--search"], "prune": old["--prune"]}
    return saved | {"settings": settings, "shards": old["set of shards"], "defaults": defaults}
