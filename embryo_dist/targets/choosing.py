"""Which kind of target a column is, from the user's words and the column's own."""

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.grades import best_class
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.target import Target


def choose_target(train: pd.DataFrame, column: str, positive: str | None) -> Target:
    names = sorted(set(train[column]) - {""})
    if len(names) < 2:
        found = f"only the class {names[0]}" if names else "no label"
        raise UserError(
            f"Task {column} has {found} in the training split, and needs two classes or more: "
            "label more embryos or choose another --task."
        )
    positive = _choose_positive(names, column, positive)
    kind = Binary if len(names) == 2 else Multiclass
    return kind(name=column, classes=(*(name for name in names if name != positive), positive))


def _choose_positive(names: list[str], column: str, positive: str | None) -> str:
    if positive is not None:
        spelt = {name.casefold(): name for name in names}
        if positive.casefold() not in spelt:
            raise UserError(f"--positive {positive} is not a class of this task: {nearest(positive, names)}")
        return spelt[positive.casefold()]
    if (best := best_class(names, column)) is None:
        raise UserError(
            f"The classes of {column} do not show which is the good one, whose probability is the score: "
            f"give it with --positive, and {nearest('', names)}"
        )
    return best
