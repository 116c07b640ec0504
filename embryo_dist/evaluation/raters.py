"""How well the model, the label and other graders of the same embryos agree."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.evaluation.metrics import draws_of, estimates
from embryo_dist.stats.bootstrap import Floats, tabulate
from embryo_dist.stats.concordance import quadratic_kappa
from embryo_dist.targets.columns import column, read_numbers
from embryo_dist.targets.grades import GARDNER_PARTS, gardner_part, is_gardner, worst_first
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis, Target


@dataclass(frozen=True, eq=False)
class Ratings:
    """Of one target."""

    raters: pd.DataFrame
    """A column for each: a place on `scale`, or a number. NaN for a blank."""
    scale: tuple[str, ...]
    """The target's classes, and any grades that only a rater gave."""


def read_ratings(
    samples: pd.DataFrame, targets: Sequence[Target], wanted: Sequence[str]
) -> list[Ratings | None]:
    """For each target, what the columns that `--raters` names say of it."""
    cells: dict[str, dict[str, pd.Series]] = {target.name: {} for target in targets}
    for each in wanted:
        task, _, name = each.lower().rpartition("=")
        given = column(samples, name)
        rated = [target for target in targets if task.strip() in ("", target.name, target.gardner)]
        if not rated:
            raise UserError(f"--raters {each} names no task of this model: {nearest(task, list(cells))}")
        parts = [target.name for target in rated if target.name in GARDNER_PARTS]
        if parts and is_gardner(given):
            for part in parts:
                cells[part][str(given.name)] = gardner_part(given, part)
        elif len(rated) == 1:
            cells[rated[0].name][str(given.name)] = given
        else:
            raise UserError(
                f"There are several tasks, so say which one {name} rates, as in "
                f"--raters {rated[0].name}={name}."
            )
    return [_on_scale(target, cells[target.name]) if cells[target.name] else None for target in targets]


def _on_scale(target: Target, cells: dict[str, pd.Series]) -> Ratings:
    table, scale = pd.DataFrame(cells), target.classes
    if not scale:
        return Ratings(table.apply(read_numbers), ())
    if target.kind == "ordinal":
        wider = worst_first({*scale, *table.to_numpy().ravel()} - {""}, target.name) or scale
        scale = wider if tuple(grade for grade in wider if grade in scale) == scale else scale
    for name in table:
        if unknown := set(table[name]) - {"", *scale}:
            raise UserError(
                f"The rater {name} gave {min(unknown)}, which is not on the scale of {target.name} "
                f"({', '.join(scale)}): correct or blank it in the label table."
            )
    places = {grade: place for place, grade in enumerate(scale)}
    return Ratings(table.apply(lambda each: each.map(places)).astype(float), scale)


def rater_agreement(scores: Scores, ratings: Ratings) -> dict[str, Any]:
    """Each rater with the `model` and with the `label`, and `between` raters, wherever both have a value."""
    raters = {name: each[scores.samples.index].to_numpy() for name, each in ratings.raters.items()}
    ours = {"model": scores.predictions, "label": scores.labels}
    if ratings.scale:
        places = dict(enumerate(map(ratings.scale.index, scores.target.classes)))
        ours = {name: pd.Series(each).map(places).to_numpy(float) for name, each in ours.items()}
    # Folds widen the intervals of a model, and have no bearing on those of people.
    people = replace(scores, samples=scores.samples.drop(columns="fold_", errors="ignore"))
    return {
        "model": {name: _agreement(scores, ours["model"], theirs) for name, theirs in raters.items()},
        "label": {name: _agreement(people, ours["label"], theirs) for name, theirs in raters.items()},
        "between": {
            f"{first} and {second}": _agreement(people, raters[first], raters[second])
            for first, second in itertools.combinations(raters, 2)
        },
    }


def _agreement(scores: Scores, first: Floats, second: Floats) -> dict[str, Any]:
    both, target = ~np.isnan(first + second), scores.target
    first, second, patients = first[both], second[both], scores.count_patients(both)
    kappa = cohens_kappa if target.positive else quadratic_kappa
    name, each = ("agreement", first == second) if target.classes else ("mae", np.abs(first - second))
    draws = draws_of(
        scores.take(both),
        lambda weights: {"kappa": kappa(first, second, weights), name: weights @ each / weights.sum(1)},
    )
    why = f"both gave every {scores.noun} one value" if patients else f"no {scores.noun} has both values"
    bases = {
        "kappa": Basis(patients, why, np.inf, (-1, 1)),
        name: Basis(patients, why, len(each) if target.classes else None),
    }
    return {**tabulate(estimates(draws, bases)), "embryos": len(each), "patients": patients}


def cohens_kappa(first: Floats, second: Floats, weights: Floats) -> Floats:
    shares, classes = weights / weights.sum(1, keepdims=True), np.unique(first)
    by_chance = ((shares @ (first[:, None] == classes)) * (shares @ (second[:, None] == classes))).sum(1)
    kappa = (shares @ (first == second) - by_chance) / (1 - by_chance)
    return np.where((by_chance < 1 - 1e-12) & weights.any(1), kappa, np.nan)
