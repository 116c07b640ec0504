"""Which kind of target a column is, from the user's words and the column's own."""

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.config.training import TaskOptions
from embryo_dist.errors import UserError
from embryo_dist.shards.splitting import MOST_CLASSES
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.columns import as_numbers, column, read_numbers
from embryo_dist.targets.grades import best_class, worst_first
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.numeric import Numeric
from embryo_dist.targets.ordinal import Ordinal
from embryo_dist.targets.outcomes import DISCARDED, as_amounts
from embryo_dist.targets.target import Target
from embryo_dist.targets.transfer import Transfer


def choose_targets(
    columns: dict[str, str | None], cohort: pd.DataFrame, train: pd.DataFrame, options: TaskOptions
) -> tuple[Target, ...]:
    """`columns` maps each name to the Gardner column that it is a part of.

    A scale's grades are those of the `cohort`, so that a rare one need not lie in `train`.
    """
    for name in (*options.orders, *options.numeric_tasks):
        if name not in columns:
            raise UserError(
                f"--order or --numeric names {name}, which is no --task: {nearest(name, columns)}"
            )
    if len(columns) == 1:
        positives = dict.fromkeys(columns, options.positive)
    else:  # It is meant for those that have such a class.
        wanted = (options.positive or "").casefold()
        positives = {
            name: wanted for name in columns if wanted and (train[name].str.casefold() == wanted).any()
        }
        if wanted and not positives:
            raise UserError(f"--positive {options.positive} is a class of none of these tasks: leave it out.")
    return tuple(
        _choose(name, gardner, cohort, train, positives.get(name), options, first=index == 0)
        for index, (name, gardner) in enumerate(columns.items())
    )


def _choose(
    name: str,
    gardner: str | None,
    cohort: pd.DataFrame,
    train: pd.DataFrame,
    positive: str | None,
    options: TaskOptions,
    first: bool,
) -> Target:
    names, everywhere = (sorted(set(rows[name]) - {""}) for rows in (train, cohort))
    if len(names) < 2:
        found = f"only the class {names[0]}" if names else "no label"
        raise UserError(
            f"Task {name} has {found} in the training split, and needs two classes or more: "
            "label more embryos or choose another --task."
        )
    if positive and (name in options.orders or name in options.numbers):
        raise UserError(f"--order and --numeric say what is best in {name} already: leave out --positive.")
    if first and options.transfer:
        return _transfer(name, train, positive, options)
    if name in options.numbers:
        read_numbers(cohort[name])
        return Numeric(name=name, gardner=gardner)
    if name in options.orders:
        classes = _given_order(name, everywhere, options.orders[name])
        return (Binary if len(classes) == 2 else Ordinal)(name=name, gardner=gardner, classes=classes)
    # A stray value that training lacks is refused where it is met, and does not make the grades classes.
    grades = [grade for grade in everywhere if grade in names or worst_first([*names, grade], name)]
    if not positive and (scale := worst_first(grades, name)) and (gardner or len(scale) > 2):
        return Ordinal(name=name, gardner=gardner, classes=scale)
    classes = _positive_last(names, _positive(name, names, positive))
    return (Binary if len(names) == 2 else Multiclass)(name=name, gardner=gardner, classes=classes)


def _given_order(name: str, found: list[str], best_first: list[str]) -> tuple[str, ...]:
    spelt = {grade.casefold(): grade for grade in found}
    if missing := sorted(spelt.keys() - set(best_first)):
        raise UserError(
            f"--order {name} leaves out the grade {missing[0]}: list every grade, best first, "
            "or leave it out with --where."
        )
    return tuple(spelt.get(grade, grade) for grade in reversed(best_first))


def _transfer(name: str, train: pd.DataFrame, positive: str | None, options: TaskOptions) -> Transfer:
    transfer = str(column(train, str(options.transfer)).name)
    cells = train[name][~train[name].isin(["", *DISCARDED])]
    names, amounts = sorted(set(cells)), as_amounts(cells)["amount"]
    if name in options.orders:
        classes = _given_order(name, names, options.orders[name])
    elif not positive and amounts.notna().mean() > 0.8:  # The others are refused by name.
        classes = "no", "yes"
    else:
        classes = _positive_last(names, _positive(name, names, positive)) if len(names) == 2 else ()
    if len(classes) != 2 or name in options.numbers or name == transfer:
        raise UserError(
            f"With --transfer, the first --task is the outcome: {name} should hold two classes such as "
            "yes and no, the number of embryos that implanted, or their share, and is not --numeric."
        )
    return Transfer(name=name, classes=classes, transfer=transfer)


def _positive_last(names: list[str], positive: str) -> tuple[str, ...]:
    return *(other for other in names if other != positive), positive


def _positive(name: str, names: list[str], positive: str | None) -> str:
    if positive is not None:
        spelt = {each.casefold(): each for each in names}
        if positive.casefold() not in spelt:
            raise UserError(f"--positive {positive} is not a class of this task: {nearest(positive, names)}")
        return spelt[positive.casefold()]
    if best := best_class(names, name):
        return best
    numbers = as_numbers(pd.Series(names), lenient=True) is not None
    if numbers and len(names) > MOST_CLASSES:
        raise UserError(
            f"Column {name} has {len(names)} different numbers: to estimate it, add --numeric {name}."
        )
    raise UserError(
        f"The classes of {name} do not show which is the good one: order them with --order "
        f"{name}=BEST,...,WORST, {f'estimate them with --numeric {name}, ' if numbers else ''}"
        f"or give it with --positive, and {nearest('', names)}"
    )
