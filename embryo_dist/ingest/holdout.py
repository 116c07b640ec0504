"""A test split that is one clinic, or everything after a date."""

import datetime

import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.dates import read_dates
from embryo_dist.ingest.labels.sheets import heading
from embryo_dist.ingest.labels.table import tidy


def held_out(metadata: pd.DataFrame, where: str | None, after: str | None) -> pd.Series:
    """Whether each embryo belongs to the test split that `--test-where` or `--test-after` describes."""
    rule = f"--test-where {where}" if where else f"--test-after {after}"
    name, _, value = (where or after or "").rpartition("=")
    column = heading(name or "date")
    if column not in metadata:
        raise UserError(f"{rule} needs a column {column}: {nearest(column, metadata.columns)}")
    values = tidy(metadata[column])
    if (values == "").any():
        raise UserError(f"Embryo {(values == '').idxmax()} has no {column}, which {rule} needs: fill it in.")
    if where:
        held = values == tidy(pd.Series([value]))[0]
    else:
        try:
            last = datetime.date.fromisoformat(value)
        except ValueError:
            raise UserError(f"--test-after cannot be {value}: write the day as in 2023-06-30.") from None
        held = values.map({text: day > last for text, day in read_dates(set(values), column).items()})
    if held.all() or not held.any():
        seen = ", ".join(sorted(set(values))[:8])
        raise UserError(f"{rule} holds out {'every' if held.all() else 'no'} embryo: {column} has {seen}.")
    if (clash := (metadata["split"] != "") & (held != (metadata["split"] == "test"))).any():
        embryo = clash.idxmax()
        raise UserError(
            f"Embryo {embryo} is already in {metadata.at[embryo, 'split']}, against {rule}: drop one."
        )
    return held
