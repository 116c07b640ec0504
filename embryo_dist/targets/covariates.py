"""Columns that the readout takes beside the images, such as the patient's age."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.errors import UserError
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.columns import (
    are_codes,
    are_ids,
    as_numbers,
    read_column,
    read_numbers,
    without_unknown,
)

MOST_CATEGORIES = 50
FEWEST_PATIENTS = 5
"""A rarer category counts as missing: little could be learnt from it, and the model's file would name it."""


@record
class Covariate:
    name: str
    gardner: str | None = None
    """The column of Gardner grades that it is a part of."""
    categories: tuple[str, ...] = ()
    """A number has none."""
    mean: tuple[float, ...]
    """In training: the number's mean, or each category's share. A missing value takes this."""
    std: float = 1.0
    missing: float | None = None
    """The share of training that had no value, if those were enough to learn what that says."""

    @property
    def width(self) -> int:
        return len(self.mean) + (self.missing is not None)

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.categories) or 'a number'})"

    def cells(self, samples: pd.DataFrame) -> pd.Series:
        return without_unknown(read_column(samples, self.name, self.gardner))

    def values(self, samples: pd.DataFrame) -> Floats:
        """The number, or the category's index. NaN where it is missing, or of an unknown category."""
        cells = self.cells(samples)
        if not self.categories:
            return read_numbers(cells)
        return np.asarray(cells.map({name: index for index, name in enumerate(self.categories)}), float)

    def note(self, samples: pd.DataFrame) -> str | None:
        """A sentence that counts the samples for which it is missing, if any."""
        absent = np.isnan(self.values(samples))
        if not absent.any():
            return None
        rare = (absent & (self.cells(samples) != "")).sum()
        of_which = f", counting {rare} with a value too rare in training to be learnt" if rare else ""
        return f"The covariate {self.name} is missing for {absent.sum()} of {len(samples)}{of_which}."

    def encode(self, values: Tensor) -> Tensor:
        """[samples, width], centred on the training split."""
        given, mean = values[:, None], values.new_tensor(self.mean)
        absent = given.isnan()
        if self.categories:  # One that only other folds have trained on is as good as missing.
            given = (given == values.new_tensor(range(len(self.mean)))).to(values.dtype)
            absent = (given * mean).sum(1, keepdim=True) == 0
        encoded = torch.where(absent, 0, (given - mean) / self.std)
        if self.missing is None:
            return encoded
        return torch.cat([encoded, absent.to(values.dtype) - self.missing], 1)


def choose_covariate(
    name: str, gardner: str | None, cohort: pd.DataFrame, train: pd.DataFrame, numeric: bool = False
) -> Covariate:
    """The categories are the `cohort`'s, so that all folds number them alike. All else is from `train`."""
    categories = None if numeric else _categories(cohort, without_unknown(cohort[name]))
    unfitted = Covariate(name=name, gardner=gardner, categories=categories or (), mean=())
    values = np.full(len(train), np.nan) if categories == () else unfitted.values(train)
    absent, known = np.isnan(values), values[~np.isnan(values)]
    without, having = (train["patient"][side].nunique() for side in (absent, ~absent))
    marked = without >= FEWEST_PATIENTS
    if having < FEWEST_PATIENTS or not (marked or np.ptp(known)):
        raise UserError(
            f"Column {name} does not vary over the training split, once values of under {FEWEST_PATIENTS} "
            "patients are set aside: leave it out of --covariates."
        )
    unfitted = replace(unfitted, missing=float(absent.mean()) if marked else None)
    if categories:
        return replace(
            unfitted, mean=tuple(np.bincount(known.astype(int), minlength=len(categories)) / len(known))
        )
    return replace(unfitted, mean=(known.mean(),), std=known.std() if np.ptp(known) else 1.0)


def _categories(cohort: pd.DataFrame, cells: pd.Series) -> tuple[str, ...] | None:
    """The values that are common enough to learn, or None for a column of numbers."""
    name, given = cells.name, cells[cells != ""]
    numbers = None if are_codes(cells) else as_numbers(cells, lenient=True)
    if are_ids(cohort, cells, numbers) and given.nunique() > FEWEST_PATIENTS:
        measured = "" if numbers is None else f", or if it is a measurement, add --numeric {name}"
        raise UserError(
            f"Column {name} holds ids, which say nothing of a new patient: leave it out of "
            f"--covariates{measured}."
        )
    if numbers is not None:
        return None
    patients = cohort["patient"][given.index].groupby(given).nunique()
    categories = tuple(patients.index[patients >= FEWEST_PATIENTS])
    if len(categories) > MOST_CATEGORIES:
        raise UserError(
            f"Column {name} has {len(categories)} values, and a covariate has at most {MOST_CATEGORIES}: "
            "add a coarser column to the label table."
        )
    return categories


def covariate_values(covariates: Sequence[Covariate], samples: pd.DataFrame) -> Tensor:
    """[samples, covariates], as a model takes them."""
    return torch.tensor(
        np.reshape([each.values(samples) for each in covariates], (len(covariates), len(samples))).T
    )


def encode(covariates: Sequence[Covariate], values: Tensor) -> Tensor:
    return torch.cat(
        [values[:, :0], *(each.encode(values[:, index]) for index, each in enumerate(covariates))], 1
    )
