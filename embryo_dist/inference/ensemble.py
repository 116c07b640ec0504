"""Combine models: several of one task into an ensemble, and two tasks into the paper's cascade."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from embryo_dist.errors import UserError
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.saved import Card, Model, load_card, load_model, targets_of
from embryo_dist.runs import ModelSource
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.grades import GARDNER_PARTS, best_class
from embryo_dist.targets.ordinal import Ordinal
from embryo_dist.targets.scores import gardner_name, prefixes, with_gardner
from embryo_dist.targets.target import Target


def open_models(
    sources: Sequence[ModelSource], device: torch.device, encoders: Sequence[Encoder] = ()
) -> list[Model]:
    """Models that give scores. Those with equal encoders, such as a frozen one's folds, share one.

    That may be one of `encoders`, which are already built.
    """
    models: list[Model] = []
    for source in sources:
        targets_of(load_card(source.file))
        models.append(load_model(source.file, encoders=[*encoders, *(model.encoder for model in models)]))
    return [model.to(device) for model in models]


def stages(cards: list[Card]) -> list[list[int]]:
    """Which of `cards` serve each task. In a cascade `viability` comes first, or else the first named."""
    names = [" with ".join(target.name for target in targets_of(card)) for card in cards]
    tasks = sorted(dict.fromkeys(names), key=lambda task: task != "viability")
    members = [[index for index, name in enumerate(names) if name == task] for task in tasks]
    if len(tasks) > 2:
        raise UserError(f"These runs predict {', '.join(tasks)}: give one task, or two for a cascade.")
    for task, indices in zip(tasks, members, strict=True):
        if len({question(cards[index]) for index in indices}) > 1:
            raise UserError(
                f"The runs for {task} differ in their classes or --positive: predict with each alone."
            )
    if len(tasks) == 2:
        (gate, *others), (grade, *more) = (cards[indices[0]].targets for indices in members)
        if others or more or not grade.classes:
            raise UserError("A cascade has one task of classes in each stage: predict with each run alone.")
        if not isinstance(gate, Binary) or _better_class(gate):
            raise UserError(
                f"A cascade passes on the embryos that {tasks[0]} predicts positive, so that task needs two "
                "classes with the favourable one as --positive: predict with each task alone."
            )
    return members


def question(card: Card) -> str:
    """Equal for models whose scores mean the same."""
    return " and ".join(map(str, targets_of(card)))


def meaning(cards: list[Card]) -> str:
    """What the score of these models is, and which way it runs."""
    *gate, targets = (cards[members[0]].targets for members in stages(cards))
    target, what = targets[0], targets[0].meaning
    if _leads_with_gardner(targets):
        what = "the sum of the expected grades of icm and te"
    elif gate and target.positive:
        what = f"{gate[0][0].meaning} and {what.removeprefix('the probability that ')}"
    elif gate:
        what = f"the expected grade of {target.name}: 1 for the worst, and 0 if not {gate[0][0].positive}"
    better = _better_class(target)
    warning = f", but the best class is {better}" if better else ""
    return f"The score is {what}. Rank 1 has the highest score{warning}."


def _better_class(target: Target) -> str | None:
    """The best class, if the model's score is the probability of another."""
    best = best_class(target.classes, target.name) if target.positive else None
    return None if best == target.positive else best


def _leads_with_gardner(targets: Sequence[Target]) -> bool:
    return bool(gardner_name(targets)) and targets[0].name in GARDNER_PARTS


def combine(cards: list[Card], outputs: list[list[Floats]]) -> pd.DataFrame:
    """`score`, `prediction` and what lies behind them, from each model's outputs for each of its targets."""
    members = stages(cards)
    tables = [_ensemble([cards[i] for i in indices], [outputs[i] for i in indices]) for indices in members]
    if len(tables) == 1:
        return tables[0]
    (gate, grade), (first, second) = tables, (cards[indices[0]].targets[0] for indices in members)
    # The second model learnt from embryos that pass the first, so its score is conditional on passing.
    if_passed = grade["score"] + (1 - second.values[0] if isinstance(second, Ordinal) else 0)
    cascade = pd.DataFrame({
        "score": gate["score"] * if_passed,
        "prediction": grade["prediction"].where(gate["prediction"] == first.positive, gate["prediction"]),
    })  # fmt: skip
    behind = [
        table.drop(columns="prediction").add_prefix(f"{target.name}_")
        for target, table in ((first, gate), (second, grade))
    ]
    return pd.concat([cascade, *behind], axis=1)


def mean_targets(cards: Sequence[Card]) -> list[Target]:
    return [
        replace(each[0].with_mean_rule(each), calibrated=all(target.calibrated for target in each))
        for each in zip(*(card.targets for card in cards), strict=True)
    ]


def _ensemble(cards: list[Card], outputs: list[list[Floats]]) -> pd.DataFrame:
    """The mean of the models' `outputs`, under the mean of their rules.

    With several targets, `score` and `prediction` are those of the first, or of the whole Gardner grade.
    """
    targets = mean_targets(cards)
    columns: dict[str, Any] = {}
    for target, prefix, each in zip(targets, prefixes(targets), zip(*outputs, strict=True), strict=True):
        own = target.columns(mean := np.mean(each, 0), target.predict(mean))
        if len(cards) > 1:
            own["spread"] = np.std([target.score(one) for one in each], 0, ddof=1)
        columns |= {prefix + name: values for name, values in own.items()}
    table, first = with_gardner(pd.DataFrame(columns), targets), prefixes(targets)[0]
    if _leads_with_gardner(targets):
        lead = table["icm_score"] + table["te_score"], table[f"{gardner_name(targets)}_prediction"]
    else:
        lead = table[f"{first}score"], table[f"{first}prediction"]
    return pd.DataFrame({"score": lead[0], "prediction": lead[1]} | dict(table.items()))
