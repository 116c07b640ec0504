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
from embryo_dist.targets.columns import are_codes, are_ids, as_numbers, read_column, read_numbers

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

    def values(self, samples: pd.DataFrame) -> Floats:
        """The number, or the category's index. NaN where it is missing, or of an unknown category."""
        cells = read_column(samples, self.name, self.gardner)
        if not self.categories:
            return read_numbers(cells)
        return np.asarray(cells.map({name: index for index, name in enumerate(self.categories)}), float)

    def note(self, samples: pd.DataFrame) -> str | None:
        """A sentence that counts the samples for which it is missing, if any."""
        absent, given = np.isnan(self.values(samples)), read_column(samples, self.name, self.gardner) != ""
        unknown = int((absent & given).sum())
        of_which = f", counting {unknown} with a value too rare in training to be learnt" * bool(unknown)
        return (
            f"The covariate {self.name} is missing for {absent.sum()} of {len(samples)}{of_which}."
            if absent.any()
            else None
        )

    def encode(self, values: Tensor) -> Tensor:
        """[samples, width], centred on the training split."""
        values = values[:, None]
        absent = values.isnan()
        given = (
            (values == values.new_tensor(range(len(self.mean)))).to(values.dtype)
            if self.categories
            else values
        )
        encoded = torch.where(absent, 0, (given - values.new_tensor(self.mean)) / self.std)
        return (
            encoded
            if self.missing is None
            else torch.cat([encoded, absent.to(values.dtype) - self.missing], 1)
        )


def choose_covariate(name: str, gardner: str | None, cohort: pd.DataFrame, train: pd.DataFrame) -> Covariate:
    """The categories are the `cohort`'s, so that all folds number them alike. All else is from `train`."""
    cells = cohort[name]
    given = cells[cells != ""]
    numbers = None if are_codes(cells) else as_numbers(cells)
    if are_ids(cohort, cells, numbers) and given.nunique() > FEWEST_PATIENTS:
        raise UserError(
            f"Column {name} holds ids, which say nothing of a new patient: leave it out of --covariates."
        )
    categories: tuple[str, ...] = ()
    if numbers is None:
        if not are_codes(cells) and as_numbers(cells, lenient=True) is not None:
            read_numbers(cells)  # Names the cell that is not one.
        patients = cohort["patient"][given.index].groupby(given).nunique()
        categories = tuple(patients.index[patients >= FEWEST_PATIENTS])
        if len(categories) > MOST_CATEGORIES:
            raise UserError(
                f"Column {name} has {len(categories)} values, and a covariate has at most {MOST_CATEGORIES}: "
                "add a coarser column to the label table."
            )
    unfitted = Covariate(name=name, gardner=gardner, categories=categories, mean=())
    values = unfitted.values(train) if categories or numbers is not None else np.full(len(train), np.nan)
    absent = np.isnan(values)
    marked = train["patient"][absent].nunique() >= FEWEST_PATIENTS
    known = values[~absent]
    if len(np.unique(known)) < (1 if marked else 2):
        raise UserError(
            f"Column {name} does not vary over the training split, once values of under {FEWEST_PATIENTS} "
            "patients are set aside: leave it out of --covariates."
        )
    shares = np.bincount(known.astype(int), minlength=len(categories)) / len(known) if categories else None
    return replace(
        unfitted,
        mean=(known.mean(),) if shares is None else tuple(shares),
        std=1.0 if categories else float(known.std()) or 1.0,
        missing=float(absent.mean()) if marked else None,
    )


def covariate_values(covariates: Sequence[Covariate], samples: pd.DataFrame) -> Tensor:
    """[samples, covariates], as a model takes them."""
    return torch.tensor(
        np.reshape([each.values(samples) for each in covariates], (len(covariates), len(samples))).T
    )


def encode(covariates: Sequence[Covariate], values: Tensor) -> Tensor:
    return torch.cat(
        [values[:, :0], *(each.encode(values[:, index]) for index, each in enumerate(covariates))], 1
    )
