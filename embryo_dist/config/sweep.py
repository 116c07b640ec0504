"""Options of `sweep`: the space to search, and how."""

import dataclasses
import math
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from embryo_dist.config.schema import read_yaml, record
from embryo_dist.config.training import UNUSED_OPTIONS, Recipe, TrainConfig
from embryo_dist.config.tune import MOST_TRIALS, READOUT_OPTIONS, ManyRuns, spelt
from embryo_dist.errors import UserError

RECIPE = tuple(field.name for field in dataclasses.fields(Recipe))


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
        axes = {name: self._axis(name, values) for name, values in spelt(self.space).items()}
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
