"""Combine models: several of one task into an ensemble, and two tasks into the paper's cascade."""

from pathlib import Path

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.evaluation.checks import targets_of
from embryo_dist.models.saved import Card, Model, load_model
from embryo_dist.runs import find_model
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.grades import best_class
from embryo_dist.targets.target import Target


def open_model(path: Path) -> Model:
    """A model that gives scores, from its run folder or its own file."""
    model = load_model(find_model(path).file)
    targets_of(model.card)
    return model


def stages(cards: list[Card]) -> dict[str, list[int]]:
    """Which of `cards` serve each task. In a cascade `viability` comes first, or else the first named."""
    names = [targets_of(card)[0].name for card in cards]
    tasks = sorted(dict.fromkeys(names), key=lambda task: task != "viability")
    members = {task: [index for index, name in enumerate(names) if name == task] for task in tasks}
    if len(tasks) > 2:
        raise UserError(f"These runs predict {', '.join(tasks)}: give one task, or two for a cascade.")
    for task, indices in members.items():
        if len({str(cards[index].targets[0]) for index in indices}) > 1:
            raise UserError(
                f"The runs for {task} differ in their classes or --positive: predict with each alone."
            )
    gate = cards[members[tasks[0]][0]].targets[0]
    if len(tasks) == 2 and (len(gate.classes) > 2 or _better_class(gate)):
        raise UserError(
            f"A cascade passes on the embryos that {tasks[0]} predicts positive, so that task needs two "
            "classes with the favourable one as --positive: predict with each task alone."
        )
    return members


def meaning(cards: list[Card]) -> str:
    """What the score of these models is, and which way it runs."""
    asked = [cards[members[0]].targets[0] for members in stages(cards).values()]
    events = " and ".join(
        f"{target.name} is {target.classes[-1]} (not {' or '.join(target.classes[:-1])})" for target in asked
    )
    better = _better_class(asked[-1])
    warning = f", but the best class is {better}" if better else ""
    return f"The score is the probability that {events}. Rank 1 has the highest score{warning}."


def _better_class(target: Target) -> str | None:
    """The best class, if the model's score is that of another."""
    best = best_class(target.classes, target.name)
    return None if best == target.classes[-1] else best


def combine(cards: list[Card], outputs: list[Floats]) -> pd.DataFrame:
    """`score`, `prediction` and what lies behind them, from each model's outputs."""
    members = stages(cards)
    found = {
        task: _ensemble([cards[index].targets[0] for index in indices], [outputs[index] for index in indices])
        for task, indices in members.items()
    }
    if len(found) == 1:
        return next(iter(found.values()))
    gate, grade = found.values()
    passed = gate["prediction"] == cards[next(iter(members.values()))[0]].targets[0].classes[-1]
    # The second model learnt from embryos that pass the first, so its score is conditional on passing.
    cascade = pd.DataFrame({
        "score": gate["score"] * grade["score"],
        "prediction": grade["prediction"].where(passed, gate["prediction"]),
    })  # fmt: skip
    behind = [table.drop(columns="prediction").add_prefix(f"{task}_") for task, table in found.items()]
    return pd.concat([cascade, *behind], axis=1)


def _ensemble(targets: list[Target], outputs: list[Floats]) -> pd.DataFrame:
    """The mean of the models' `outputs`, under the mean of their rules."""
    target, mean = targets[0].with_mean_rule(targets), np.mean(outputs, 0)
    table = pd.DataFrame(target.columns(mean, target.predict(mean)))
    scores = [target.score(each) for each in outputs]
    return table.assign(spread=np.std(scores, 0, ddof=1)) if len(targets) > 1 else table
