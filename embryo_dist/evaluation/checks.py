"""What is refused before any scoring: patients that a model has seen, and columns that cannot be reported."""

from collections.abc import Iterable

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.errors import UserError
from embryo_dist.evaluation.columns import column, grades, groups
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.task import Task


def check_blind(seen: set[str], task: Task, options: ReportOptions) -> None:
    """Refuse `task`'s test split if it holds any of the patients whom a model has `seen`."""
    if not options.unrelated_ids:
        refuse_seen(seen, task.shards.samples["patient"].iloc[task.rows("test")])


def refuse_seen(seen: set[str], patients: pd.Series) -> None:
    if count := count_seen(seen, patients):
        raise UserError(
            f"The model or its --init ancestor has already seen {count} of the {patients.nunique()} patients "
            "to be tested: build the shards with --extend on the ones it trained on, or pass "
            "--unrelated-ids if these are other people whose ids merely coincide."
        )


def count_seen(seen: set[str], patients: pd.Series) -> int:
    return len(_as_retyped(seen) & _as_retyped(patients))


def check_report_options(shards: Shards, options: ReportOptions) -> None:
    for name in options.subgroups:
        groups(shards.samples, name)
    for wanted in options.against:
        grades(shards.samples, wanted)
    if options.aggregate:
        wholes = column(shards.samples, options.aggregate)
        if (shards.samples["patient"][wholes != ""].groupby(wholes).nunique() > 1).any():
            raise UserError(
                f"One {options.aggregate} spans several patients, so --aggregate cannot average over it: "
                "name a column that lies within a patient, or use --subgroups."
            )


def _as_retyped(patients: Iterable[str]) -> set[str]:
    """Ids without the letter case and leading zeros that a spreadsheet may have changed."""
    return {patient.strip().casefold().lstrip("0") for patient in patients}
