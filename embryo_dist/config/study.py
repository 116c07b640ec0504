"""Options of `study`: its runs, and the tables that report them."""

import dataclasses
import re
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from embryo_dist.config.schema import nearest, record
from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import MOST_TRIALS, READOUT_OPTIONS, TRAIN_OPTIONS, ManyRuns, spelt
from embryo_dist.errors import UserError


@record
class Table:
    runs: tuple[str, ...]
    """A row each."""
    by: Annotated[tuple[str, ...], Field(min_length=1)]
    """The options that label a row. Rows that differ only in the last are compared with their first."""
    split: Literal["val", "test"] = "val"
    spread: Literal["sd", "se"] = "sd"
    figures: tuple[Literal["curve", "roc", "tsne", "gradcam"], ...] = ()

    def __post_init__(self) -> None:
        if self.split == "val" and {"tsne", "gradcam"} & set(self.figures):
            raise UserError("tsne and gradcam show the test split: give their table `split: test`.")


@record
class StudyConfig(ManyRuns):
    seeds: Annotated[int, Field(gt=0, le=100)] = 3
    """How many times to repeat each run, with seeds counted up from --seed. With --folds, on each fold."""
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Options of every run that neither it nor a flag sets."""
    runs: dict[str, dict[str, Any] | None] = dataclasses.field(default_factory=dict)
    """Each run's own options, by its name. `init` may name an earlier run."""
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    """What to report, by title."""

    @property
    def repeats(self) -> list[dict[str, int]]:
        """What sets each repeat of a run apart: its seed, and with --folds but no --fold, its fold."""
        if not self.folds or "fold" in self.fixed:
            return [{"seed": self.seed + count} for count in range(self.seeds)]
        if isinstance(self.folds, str):
            raise UserError("A study deals its seeds among a number of --folds: give one, or use `crossval`.")
        return [
            {"seed": self.seed + count, "fold": count % self.folds}
            for count in range(self.seeds * self.folds)
        ]

    @cached_property
    def kept(self) -> dict[str, dict[str, Any]]:
        """Each run's options, but for runs that contradict a given option or start from one that does."""
        if not self.runs:
            raise UserError("A study needs `runs`: give one such as --config tune/paya.yaml.")
        if len(self.runs) * len(self.repeats) > MOST_TRIALS:
            raise UserError(f"A study makes {MOST_TRIALS} runs at most: lower --seeds, or split it.")
        shared = {name: value for name, value in spelt(self.defaults).items() if name not in self.fixed}
        kept: dict[str, dict[str, Any]] = {}
        for index, (run, written) in enumerate(self.runs.items()):
            values = spelt(written or {})
            if not re.fullmatch(r"\w[\w.+-]*", run):
                raise UserError(f"{run!r} cannot name a run's folder: use letters, digits, dots and dashes.")
            if "seed" in shared | values:
                raise UserError("A study sets each run's seed itself: use `seeds`, and --seed for the first.")
            if "folds" in shared | values:
                raise UserError("A study's runs share their folds: give --folds, or `folds` beside `seeds`.")
            parent = self.parent(run)
            if parent and parent not in list(self.runs)[:index]:
                raise UserError(f"Run {run} starts from {parent}, so list it after that run.")
            own = {name: self._checked(name, value) for name, value in values.items()}
            agrees = all(self.fixed.get(name, value) == value for name, value in own.items())
            if agrees and (parent is None or parent in kept):
                kept[run] = shared | own
        if not kept:
            raise UserError("Every run of this study contradicts an option that you gave: drop that option.")
        return kept

    @property
    def left_out(self) -> list[str]:
        return [run for run in self.runs if run not in self.kept]

    def _check(self) -> None:
        super()._check()
        if not self.tables:
            raise UserError("A study needs `tables`, each with its `runs` and the options it goes `by`.")
        for title, table in self.tables.items():
            for kind, names, known in ("run", table.runs, self.runs), ("option", table.by, TRAIN_OPTIONS):
                for name in set(names) - set(known):
                    raise UserError(f"{title} names the unknown {kind} {name}: {nearest(name, known)}")
            for name in set(READOUT_OPTIONS) & set(table.by) if table.split == "val" else ():
                raise UserError(
                    f"{title} goes by {name}, which has no part in validation scores: give it `split: test`."
                )

    def parent(self, run: str) -> str | None:
        """The run of this study whose encoder `run` starts from."""
        init = (self.runs[run] or {}).get("init")
        return str(init) if str(init) in self.runs else None

    def samples(self) -> list[TrainConfig]:
        return [self.training(self._standalone(run)) for run in self.kept]

    def _standalone(self, run: str) -> dict[str, Any]:
        """A run's options, with its parent's backbone in place of a parent that has not trained yet."""
        if (parent := self.parent(run)) is None:
            return self.kept[run]
        origin = self.training(self._standalone(parent))
        return self.kept[run] | {
            "init": origin.init,
            "backbone": origin.backbone,
            "pretrained": origin.pretrained,
        }
