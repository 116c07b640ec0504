"""Options of `crossval` and `runs`, and those that every command of many runs adds to `train`'s."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import PositiveInt, model_serializer, model_validator
from pydantic_core import ArgsKwargs

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, record, to_values
from embryo_dist.config.training import Folds, TrainConfig
from embryo_dist.errors import UserError

MOST_TRIALS = 2000
TRAIN_OPTIONS = tuple(field.name for field in dataclasses.fields(TrainConfig))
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
class RunsConfig:
    dir: Annotated[AbsolutePath, POSITIONAL]
    """The folder under which to look for runs, at any depth."""


def spelt(values: Mapping[str, Any]) -> dict[str, Any]:
    """Options may be spelt as their flags are."""
    return {name.replace("-", "_"): value for name, value in values.items()}
