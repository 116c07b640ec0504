"""Split shards anew: into a cohort, and into folds of patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.config.training import MOST_FOLDS, TaskOptions
from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.splitting import MOST_CLASSES, assign_folds, link_patients
from embryo_dist.targets.columns import IDENTIFIERS, as_numbers, bands, column
from embryo_dist.terminal import counted

INNER_FOLDS = 5
OUTSIDE, BLIND, ASIDE = "outside", "blind", "aside"
"""Splits that no run reads: what --where leaves out, the test split of a cross-validation, and the other
embryos of a patient who has some in the held-out fold."""


def within(samples: pd.DataFrame, where: Sequence[str]) -> pd.Series:
    """Whether each sample meets every `COLUMN=VALUE[,VALUE...]`."""
    inside = pd.Series(True, samples.index)
    for condition in where:
        name, _, listed = condition.partition("=")
        cells = column(samples, name).str.casefold()
        known, listed = set(cells), listed.strip().casefold()
        values = {listed} if listed in known else {value.strip() for value in listed.split(",")}
        if unknown := sorted(values - known):
            raise UserError(f"No embryo has {cells.name} {unknown[0]}: {nearest(unknown[0], known - {''})}")
        inside &= cells.isin(values)
    if not inside.any():
        raise UserError("No embryo meets all of --where: for either of two values, use COLUMN=A,B.")
    return inside


def folded(samples: pd.DataFrame, shards: Shards, options: TaskOptions, targets: list[str]) -> pd.Series:
    """Each sample's split in the run of `options.fold`. `samples` are those of `shards`, less any OUTSIDE."""
    split, groups = samples["split"].copy(), link_patients(samples)
    split = split.mask((split == "test") & (options.nested and not options.all_patients), BLIND)
    dealt = _dealt(shards.samples, options)
    if isinstance(options.folds, str):
        held = column(samples, options.folds) == fold_names(shards.samples, options)[options.fold]
    elif options.nested:
        held = deal(samples[dealt], groups, targets, options.folds or 0) == options.fold
    else:  # The same for every task, time and cohort, so that no run validates on whom its --init trained on.
        rest, labels = shards.samples["split"] != "test", list(shards.manifest.labels)
        held = pd.Series(
            assign_folds(shards.samples[rest], groups[rest], labels, options.folds or 0) == options.fold,
            samples.index[rest],
        )
    held = held.reindex(samples.index, fill_value=False) & dealt
    split[dealt] = np.where(groups[dealt].isin(groups[held]), ASIDE, "train")
    split[held] = "test" if options.nested else "val"
    return split


def with_validation(samples: pd.DataFrame, targets: list[str]) -> pd.Series:
    """The splits, with a part of the training patients as validation."""
    inner = deal(samples[samples["split"] == "train"], link_patients(samples), targets, INNER_FOLDS)
    return samples["split"].mask(samples.index.isin(inner.index[inner == 0]), "val")


def deal(samples: pd.DataFrame, groups: pd.Series, columns: list[str], folds: int) -> pd.Series:
    """Each sample's fold, with these columns in balance. Numbers are balanced by their quantiles."""
    strata = samples[["hpi", *columns]].copy()
    for name in columns:
        if strata[name].nunique() > MOST_CLASSES and (numbers := as_numbers(strata[name])) is not None:
            strata[name] = np.where(numbers.isna(), "", bands(numbers.to_numpy()).astype(str))
    return pd.Series(assign_folds(strata, groups[samples.index], columns, folds), samples.index)


def fold_names(samples: pd.DataFrame, options: TaskOptions) -> list[str]:
    """`samples` are those of the shards, with their own splits."""
    if not isinstance(options.folds, str):
        return [str(number) for number in range(options.folds or 0)]
    samples = samples[_dealt(samples, options)]
    cells = column(samples, options.folds)
    if cells.name in IDENTIFIERS:
        raise UserError(f"Column {cells.name} holds ids, and no fold parts a patient: give --folds a number.")
    if blank := int((cells == "").sum()):
        raise UserError(
            f"Column {cells.name} is blank for {blank} samples, which would be in no fold: fill it in, "
            "or leave them out with --where."
        )
    names = sorted(set(cells))
    if not 2 <= len(names) <= MOST_FOLDS:
        raise UserError(
            f"Column {cells.name} has {counted(len(names), 'value')} here, and --folds takes 2 to "
            f"{MOST_FOLDS}: name another column, or give a number."
        )
    if options.fold >= len(names):
        raise UserError(f"Column {cells.name} has {len(names)} values, and --fold counts them from 0.")
    return names


def _dealt(samples: pd.DataFrame, options: TaskOptions) -> pd.Series:
    """Whether each sample is in any fold."""
    return within(samples, options.where) & ((samples["split"] != "test") | options.all_patients)
