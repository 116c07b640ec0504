"""Combine models: several of one task into an ensemble, and two tasks into the paper's cascade."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.evaluation.checks import labelled_task
from embryo_dist.evaluation.scores import Floats, score_columns
from embryo_dist.models.saved import Card, Model, load_model
from embryo_dist.runs import find_model
from embryo_dist.targets.grades import best_class


def open_model(path: Path) -> Model:
    """A model that gives scores, from its run folder or its own file."""
    model = load_model(find_model(path).file)
    labelled_task(model.card)
    return model


def stages(cards: list[Card]) -> dict[str, list[int]]:
    """Which of `cards` serve each task. In a cascade `viability` comes first, or else the first named."""
    names = [labelled_task(card) for card in cards]
    tasks = sorted(dict.fromkeys(names), key=lambda task: task != "viability")
    members = {task: [index for index, name in enumerate(names) if name == task] for task in tasks}
    if len(tasks) > 2:
        raise UserError(f"These runs predict {', '.join(tasks)}: give one task, or two for a cascade.")
    for task, indices in members.items():
        if len({cards[index].classes for index in indices}) > 1:
            raise UserError(
                f"The runs for {task} differ in their classes or --positive: predict with each alone."
            )
    gate = cards[members[tasks[0]][0]]
    if len(tasks) == 2 and (len(gate.classes) > 2 or _better_class(gate)):
        raise UserError(
            f"A cascade passes on the embryos that {tasks[0]} calls positive, so that task needs two classes "
            "with the favourable one as --positive: predict with each task alone."
        )
    return members


def meaning(cards: list[Card]) -> str:
    """What the score of these models is, and which way it runs."""
    asked = [cards[members[0]] for members in stages(cards).values()]
    events = " and ".join(
        f"{card.task} is {card.classes[-1]} (not {' or '.join(card.classes[:-1])})" for card in asked
    )
    better = _better_class(asked[-1])
    warning = f", but the best class is {better}" if better else ""
    return f"The score is the probability that {events}. Rank 1 has the highest score{warning}."


def _better_class(card: Card) -> str | None:
    """The best class, if the model's score is that of another."""
    best = best_class(card.classes, labelled_task(card))
    return None if best == card.classes[-1] else best


def combine(cards: list[Card], probabilities: list[Floats]) -> pd.DataFrame:
    """`score`, `prediction` and what lies behind them, from each model's [embryos, classes]."""
    members = stages(cards)
    found = {
        task: _ensemble(
            [cards[index] for index in indices], np.stack([probabilities[index] for index in indices])
        )
        for task, indices in members.items()
    }
    if len(found) == 1:
        return next(iter(found.values()))
    gate, grade = found.values()
    passed = gate["prediction"] == cards[next(iter(members.values()))[0]].classes[-1]
    # The second model learnt from embryos that pass the first, so its score is conditional on passing.
    cascade = pd.DataFrame({
        "score": gate["score"] * grade["score"],
        "prediction": grade["prediction"].where(passed, gate["prediction"]),
    })  # fmt: skip
    behind = [table.drop(columns="prediction").add_prefix(f"{task}_") for task, table in found.items()]
    return pd.concat([cascade, *behind], axis=1)


def _ensemble(cards: list[Card], probabilities: Floats) -> pd.DataFrame:
    """The mean of `probabilities` [models, embryos, classes], called by the mean of the models' rules."""
    even = (1 / len(cards[0].classes),) * len(cards[0].classes)
    rule = replace(
        cards[0],
        threshold=fmean(card.threshold for card in cards),
        prevalence=tuple(np.mean([card.prevalence or even for card in cards], axis=0)),
    )
    table = pd.DataFrame(score_columns(rule, probabilities.mean(0)))
    return table.assign(spread=probabilities[:, :, -1].std(0, ddof=1)) if len(cards) > 1 else table
