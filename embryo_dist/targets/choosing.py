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
from embryo_dist.targets.target import Target
from embryo_dist.targets.transfer import DISCARDED, Transfer, as_counts


def choose_targets(
    columns: dict[str, str | None], cohort: pd.DataFrame, train: pd.DataFrame, options: TaskOptions
) -> tuple[Target, ...]:
    """`columns` maps each name to the Gardner column that it is a part of.

    A scale's grades are those of the `cohort`, so that a rare one need not lie in `train`.
    """
    for name in (*options.orders, *options.numbers):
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
        return _transfer(name, cohort, positive, options)
    if name in options.numbers:
        read_numbers(cohort[name])
        return Numeric(name=name, gardner=gardner)
    if name in options.orders:
        classes = _given_order(name, everywhere, options.orders[name])
        return (Binary if len(classes) == 2 else Ordinal)(name=name, gardner=gardner, classes=classes)
    if not positive and (scale := worst_first(everywhere, name)) and (gardner or len(scale) > 2):
        return Ordinal(name=name, gardner=gardner, classes=scale)
    positive = _positive(name, names, positive)
    classes = (*(other for other in names if other != positive), positive)
    return (Binary if len(names) == 2 else Multiclass)(name=name, classes=classes)


def _given_order(name: str, found: list[str], best_first: list[str]) -> tuple[str, ...]:
    spelt = {grade.casefold(): grade for grade in found}
    if missing := sorted(spelt.keys() - set(best_first)):
        raise UserError(f"--order {name} leaves out the grade {missing[0]}: list every grade, best first.")
    return tuple(spelt.get(grade, grade) for grade in reversed(best_first))


def _transfer(name: str, cohort: pd.DataFrame, positive: str | None, options: TaskOptions) -> Transfer:
    transfer = str(column(cohort, str(options.transfer)).name)
    names = sorted(set(cohort[name]) - {"", *DISCARDED})
    if name in options.orders:
        classes = _given_order(name, names, options.orders[name])
    elif as_counts(cohort[name]) is not None:
        classes = "no", "yes"
    else:
        positive = _positive(name, names, positive)
        classes = (*(other for other in names if other != positive), positive)
    if len(classes) != 2 or name in options.numbers:
        raise UserError(
            f"With --transfer, the first --task is the outcome: {name} should hold yes and no, the number of "
            "embryos that implanted, or their share, and is not --numeric."
        )
    return Transfer(name=name, classes=classes, transfer=transfer)


def _positive(name: str, names: list[str], positive: str | None) -> str:
    if positive is not None:
        spelt = {each.casefold(): each for each in names}
        if positive.casefold() not in spelt:
            raise UserError(f"--positive {positive} is not a class of this task: {nearest(positive, names)}")
        return spelt[positive.casefold()]
    if best := best_class(names, name):
        return best
    if len(names) > MOST_CLASSES and as_numbers(pd.Series(names), lenient=True) is not None:
        raise UserError(
            f"Column {name} has {len(names)} different numbers: to estimate it, add --numeric {name}."
        )
    raise UserError(
        f"The classes of {name} do not show which is the good one: order them with --order "
        f"{name}=BEST,...,WORST, or give it with --positive, and {nearest('', names)}"
    )
