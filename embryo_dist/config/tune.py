"""Options of `crossval`, `sweep` and `study`, which also take every option of `train`, and of `runs`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_serializer, model_validator
from pydantic_core import ArgsKwargs

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, nearest, read_yaml, record, to_values
from embryo_dist.config.training import UNUSED_OPTIONS, Folds, Recipe, TrainConfig
from embryo_dist.errors import UserError

MOST_TRIALS = 2000
TRAIN_OPTIONS = tuple(field.name for field in dataclasses.fields(TrainConfig))
RECIPE = tuple(field.name for field in dataclasses.fields(Recipe))
READOUT_OPTIONS = ("covariates", "sensitivity")
"""They change the final readout, and not the probe that validates."""


@record
class ManyRuns(TrainConfig):
    """Remembers which options were given, because those hold in every run. Only they are saved."""

    out: AbsolutePath
    """The folder of the results and of every run."""
    devices: PositiveInt | None = None
    """Ranks in each run, all on one node. Default: one."""
    runs_per_device: PositiveInt = 1
    """How many one-rank runs share a GPU, or a CPU core."""
    ray_address: str | None = None
    """HOST:PORT of a Ray cluster that this node belongs to. Default: start a private one."""

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, arguments: ArgsKwargs, build: Callable[[ArgsKwargs], Self]) -> Self:
        given = cls._completed(arguments.kwargs or {})
        options = build(ArgsKwargs((), given))
        object.__setattr__(options, "_given", frozenset(given))
        options._check()
        return options

    @model_serializer(mode="wrap")
    def _only_given(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in vars(self)["_given"]}

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def _check(self) -> None:
        if self.ranks > 1 and self.runs_per_device > 1:
            raise UserError("Only one-rank runs can share a device: drop --runs-per-device or --devices.")

    @cached_property
    def ranks(self) -> int:
        """The most that one run has."""
        return max(config.devices or 1 for config in self.samples())

    @cached_property
    def fixed(self) -> dict[str, Any]:
        """The options of `train` that were given."""
        given = to_values(self).items()
        return {name: value for name, value in given if name in TRAIN_OPTIONS and value is not None}

    def training(self, values: Mapping[str, Any]) -> TrainConfig:
        """One run's options. Unless `values` give it a folder, it has one that is never made."""
        return TrainConfig(**{"devices": 1, **self.fixed, "out": self.out / "unused", **values})

    def samples(self) -> list[TrainConfig]:
        """Runs that between them take every value that any run will: enough to check before starting."""
        raise NotImplementedError

    def _checked(self, name: str, value: Any) -> Any:
        """`value` in the form that the option `name` stores."""
        if name == "out":
            raise UserError("Each run's folder lies under --out: take `out` from among the values that vary.")
        return to_values(self.training({name: value}))[name]


@record
class CrossvalConfig(ManyRuns):
    out: AbsolutePath
    """The folder of the report and of every fold. It is itself a model: its folds' ensemble."""
    folds: Folds = 5
    """How many folds of patients, or a column whose values are the folds, such as the clinic."""
    all_patients: bool = False
    """Deal the test split's patients into the folds too. Otherwise it stays blind."""
    devices: PositiveInt | None = None
    """Ranks in each fold, all on one node. Default: one. A frozen encoder's features use every GPU."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("fold"):
            raise UserError("crossval runs every fold: leave out --fold.")
        return given | {"folds": given.get("folds") or 5, "nested": True}

    def samples(self) -> list[TrainConfig]:
        return [self.training({})]


@record
class Range:
    low: int | float
    high: int | float
    """Integers if the option is one."""
    log: bool = False

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf


@record
class Search:
    """What a sweep's folder keeps for good, besides the recipes of its trials."""

    space: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For each option to search, a list of values or `{low: A, high: B, log: true}`."""
    search: Literal["grid", "random", "optuna"] = "optuna"
    """Try every combination, draw at random, or let Optuna's TPE choose."""
    prune: bool = True
    """Stop unpromising trials early, with ASHA."""


@record
class SweepConfig(Search, ManyRuns):
    trials: Annotated[int, Field(gt=0, le=MOST_TRIALS)] | None = None
    """How many trials. Raise it to extend a finished sweep. Default: the whole grid, or 24."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given if "space" in given else read_yaml(Path("tune/joint.yaml")) | given

    @cached_property
    def axes(self) -> dict[str, tuple[Any, ...] | Range]:
        """The space without the options that were given, or that the method has no use for."""
        if not self.space:
            raise UserError("The sweep's `space` is empty: list the values of an option under it.")
        axes = {name: self._axis(name, values) for name, values in _spelt(self.space).items()}
        unused = UNUSED_OPTIONS.get(self.method, ())
        return {name: axis for name, axis in axes.items() if name not in (*self.fixed, *unused)}

    @property
    def size(self) -> float:
        """How many points the space has."""
        return math.prod(axis.size if isinstance(axis, Range) else len(axis) for axis in self.axes.values())

    @property
    def count(self) -> int:
        """How many trials there will be."""
        return int(min(self.size, self.trials or (self.size if self.search == "grid" else 24)))

    def _check(self) -> None:
        super()._check()
        for name in set(READOUT_OPTIONS) & set(self.axes):
            raise UserError(
                f"A trial's score is of the images alone, so {name} cannot be searched: compare its values "
                "with `crossval`, or in a study's table with `split: test`."
            )
        ranges = any(isinstance(axis, Range) for axis in self.axes.values())
        if self.search == "grid" and (ranges or self.size > MOST_TRIALS):
            raise UserError(
                f"A grid takes lists of values, and {MOST_TRIALS} combinations at most: "
                "shorten it, or use --search random."
            )

    def samples(self) -> list[TrainConfig]:
        ends = {
            name: (axis.low, axis.high) if isinstance(axis, Range) else axis
            for name, axis in self.axes.items()
        }
        return [
            self.training({name: values[min(index, len(values) - 1)] for name, values in ends.items()})
            for index in range(max(map(len, ends.values()), default=1))
        ]

    def _axis(self, name: str, values: Any) -> tuple[Any, ...] | Range:
        if isinstance(values, list | tuple) and 0 < len(values) <= MOST_TRIALS:
            checked = [self._checked(name, value) for value in values]
            return tuple({repr(value): value for value in checked}.values())
        if isinstance(values, dict) and {"low", "high"} <= set(values):
            ends = {end: self._checked(name, values[end]) for end in ("low", "high")}
            if all(type(end) in (int, float) for end in ends.values()):
                span = Range(**values | ends)
                if span.low < span.high and (span.low > 0 or not span.log):
                    return span
        raise UserError(
            f"In `space`, {name} should be a list of values, or numbers {{low: A, high: B}} with A below B "
            "(and above 0 with `log: true`)."
        )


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
        shared = {name: value for name, value in _spelt(self.defaults).items() if name not in self.fixed}
        kept: dict[str, dict[str, Any]] = {}
        for index, (run, written) in enumerate(self.runs.items()):
            values = _spelt(written or {})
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


@record
class RunsConfig:
    dir: Annotated[AbsolutePath, POSITIONAL]
    """The folder under which to look for runs, at any depth."""


def _spelt(values: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be spelt as their flags are."""
    return {name.replace("-", "_"): value for name, value in values.items()}
