"""One question asked of the shards: some targets and covariates, at one time, in one cohort."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from embryo_dist.config.schema import nearest
from embryo_dist.config.training import TaskOptions
from embryo_dist.data.folds import BLIND, OUTSIDE, folded, with_validation, within
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.splitting import link_patients
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.targets.choosing import choose_targets
from embryo_dist.targets.columns import IDENTIFIERS, UNKNOWN, read_column, without_unknown
from embryo_dist.targets.covariates import Covariate, choose_covariate
from embryo_dist.targets.grades import GARDNER_PARTS, gardner_part, is_gardner
from embryo_dist.targets.target import Target
from embryo_dist.terminal import counted


@dataclass(frozen=True, eq=False)
class Task:
    shards: Shards
    """With this task's splits, and a column for each target and covariate."""
    targets: tuple[Target, ...]
    hpi: float | None
    covariates: tuple[Covariate, ...] = ()
    written: dict[str, pd.Series] = field(default_factory=dict)
    """The targets' columns as the label table has them."""
    notes: tuple[str, ...] = ()
    """How the columns were read, and what could not be."""

    @classmethod
    def of(
        cls,
        shards: Shards,
        targets: Sequence[Target],
        hpi: float | None,
        covariates: Sequence[Covariate] = (),
    ) -> Self:
        columns = {each.name: read_column(shards.samples, each.name, each.gardner) for each in covariates}
        written = {each.name: read_column(shards.samples, each.name, each.gardner) for each in targets}
        embryos = shards.samples.drop_duplicates("embryo")
        parted = {each.gardner for each in targets} | {each.gardner for each in covariates}
        notes = [note for name in embryos if name in parted for note in _unparted(embryos, str(name))]
        for target in targets:
            columns[target.name], how = target.read(shards)
            notes += [*_unknown(embryos, target), *how]
        shards = replace(shards, samples=shards.samples.assign(**columns))
        return cls(shards, tuple(targets), hpi, tuple(covariates), written, tuple(notes))

    def rows(self, split: str) -> Indices:
        """The rows of `shards.samples` in `split`, or in `all` three, that have this time and any label."""
        samples = self.shards.samples
        labelled = (samples[[target.name for target in self.targets]] != "").any(axis=1)
        wanted = samples["split"].isin(SPLITS if split == "all" else [split]) & labelled
        return np.flatnonzero(wanted if self.hpi is None else wanted & (samples["hpi"] == self.hpi))

    def samples(self, rows: Indices) -> pd.DataFrame:
        return self.shards.samples.iloc[rows]

    def check(self, split: str) -> None:
        """Refuse a cell that cannot be read, such as a class that training never saw."""
        samples = self.samples(self.rows(split))
        for read in (*(each.labels for each in self.targets), *(each.values for each in self.covariates)):
            read(samples)

    def with_split(self, split: pd.Series) -> Self:
        return replace(self, shards=replace(self.shards, samples=self.shards.samples.assign(split=split)))

    def where(self, conditions: Sequence[str]) -> Self:
        samples = self.shards.samples.assign(**self.written)
        return self.with_split(samples["split"].where(within(samples, conditions), OUTSIDE))


def choose_task(shards: Shards, options: TaskOptions, frozen: bool = False) -> Task:
    """The task that a user's words mean; what they leave open is taken from the shards.

    In a cross-validation, a `frozen` encoder needs no validation split.
    """
    hpi, named = choose_time(shards, options.hpi), choose_columns(shards, options)
    # --positive takes a lone column as it is: each of its values is a class.
    as_written = bool(options.positive and len(named) == 1 and not options.transfer)
    columns = _parted(shards, named, named if as_written else [*options.orders, *options.numbers])
    inputs = _parted(shards, [_known(shards, name) for name in options.covariates], ())
    _check_inputs(shards, columns, inputs, options)

    samples = shards.samples
    samples = samples.assign(
        **{name: read_column(samples, name, part) for name, part in (columns | inputs).items()}
    )
    samples["split"] = samples["split"].where(within(samples, options.where), OUTSIDE)
    if not as_written:
        samples = samples.assign(**{name: without_unknown(samples[name]) for name in columns})
    if options.folds:
        samples["split"] = folded(samples, shards, options, list(columns))
    if options.nested and not frozen:
        samples["split"] = with_validation(samples, list(columns))
    cohort = samples[(samples["split"] != OUTSIDE) & (hpi is None or samples["hpi"] == hpi)]
    train = cohort[cohort["split"] == "train"]
    targets = choose_targets(columns, cohort, train, options)
    if isinstance(options.folds, int):
        _check_folds(cohort, targets, options)
    labelled = train[(train[list(columns)] != "").any(axis=1)]
    known = cohort[cohort["split"] != (BLIND if options.nested else "test")]
    covariates = [
        choose_covariate(name, part, known, labelled, name in options.numbers)
        for name, part in inputs.items()
    ]
    return Task.of(shards, targets, hpi, covariates).with_split(samples["split"])


def choose_time(shards: Shards, hpi: float | None) -> float | None:
    """`hpi` if the shards have it; by default their latest time."""
    times = shards.manifest.preprocessing.hpi
    if hpi is None:
        return max(times, default=None)
    if hpi not in times:
        held = f"frames at {', '.join(f'{time:g}' for time in times)} hpi" if times else "no times"
        raise UserError(f"These shards hold {held}, so --hpi cannot be {hpi:g}.")
    return hpi


def choose_columns(shards: Shards, options: TaskOptions) -> list[str]:
    """The label columns that `--task` names."""
    columns = list(shards.manifest.labels)
    if not columns:
        raise UserError("These shards have no labels: build them with --labels, or use --method simclr.")
    if named := options.tasks or (*options.orders, *options.numeric_tasks):
        return [_known(shards, name) for name in named]
    if len(columns) > 1 and "viability" not in columns:
        raise UserError(f"Say which column to learn with --task: choose from {', '.join(columns)}.")
    return columns if len(columns) == 1 else ["viability"]


def _known(shards: Shards, name: str) -> str:
    labels, lower = shards.manifest.labels, name.lower()
    if lower in labels or (lower in GARDNER_PARTS and len(_gardner_columns(shards, list(labels))) == 1):
        return lower
    if lower in IDENTIFIERS:
        raise UserError(f"Column {name} holds ids, and is no task or covariate: name a label column.")
    raise UserError(f"These shards have no column {name}: {nearest(name, labels)}")


def _gardner_columns(shards: Shards, names: list[str]) -> list[str]:
    samples = shards.samples[shards.samples["split"] != "test"]
    return [name for name in names if is_gardner(without_unknown(samples[name]))]


def _parted(shards: Shards, names: list[str], whole: Sequence[str]) -> dict[str, str | None]:
    """Each column with None, and each part of a column of Gardner grades with that column's name.

    Such a column gives all three parts, unless it is `whole`.
    """
    found: list[tuple[str, str | None]] = []
    for name in names:
        if name not in shards.manifest.labels:
            found.append((name, _gardner_columns(shards, list(shards.manifest.labels))[0]))
        elif name not in whole and _gardner_columns(shards, [name]):
            found += [(part, name) for part in GARDNER_PARTS]
        else:
            found.append((name, None))
    if twice := [name for name, times in Counter(name for name, _ in found).items() if times > 1]:
        raise UserError(f"{twice[0]} is named twice, by itself or as a part of Gardner grades: name it once.")
    return dict(found)


def _check_inputs(
    shards: Shards, columns: dict[str, str | None], inputs: dict[str, str | None], options: TaskOptions
) -> None:
    """Refuse a covariate that gives the answer away."""
    maps = shards.manifest.classes or {}
    sources = {" ".join(maps[name].column.lower().split()) for name in columns if name in maps}
    for name, gardner in inputs.items():
        if name in columns or gardner in columns:
            shown = name if name in columns else gardner
            raise UserError(f"Column {shown} is to be predicted, so it cannot be among the --covariates too.")
        if {gardner, name} & {*sources, (options.transfer or "").lower()}:
            raise UserError(
                f"The labels are made from column {gardner or name}: leave it out of --covariates."
            )


def _unparted(embryos: pd.DataFrame, name: str) -> Iterator[str]:
    """Count the cells of a Gardner column that are no such grade."""
    unread = embryos[(embryos[name] != "") & (gardner_part(embryos[name], "expansion") == "")]
    if len(unread):
        patients = unread.groupby(name)["patient"].nunique()  # One patient's text may be a note on her.
        shown = ", ".join(patients[patients > 1].nlargest(5).index)
        these = counted(len(unread), "embryo") + (f", such as {shown}" if shown else "")
        yield f"Column {name} is no Gardner grade for {these}: read as blank."


def _unknown(embryos: pd.DataFrame, target: Target) -> Iterator[str]:
    """Count the cells that say they are not known."""
    cells = read_column(embryos, target.name, target.gardner)
    others = ",".join(name for name in target.classes if name not in UNKNOWN)
    as_class = f"a class. To leave them out, add --where {target.name}={others}"
    for word, count in cells[cells.isin(UNKNOWN)].value_counts().items():
        meaning = as_class if word in target.classes else "blank"
        yield f"Column {target.name} is {word} for {counted(count, 'embryo')}: read as {meaning}."


def _check_folds(cohort: pd.DataFrame, targets: Sequence[Target], options: TaskOptions) -> None:
    dealt = cohort[cohort["split"].isin(SPLITS if options.nested else ["train", "val"])]
    groups = link_patients(dealt)
    for target in targets:
        cells = dealt[target.name]
        by_class = target.kind in ("binary", "multiclass")
        fewest = groups[cells != ""].groupby(cells if by_class else cells != "").nunique().min()
        if fewest < int(options.folds or 0):
            raise UserError(
                f"{'One class of' if by_class else 'Task'} {target.name} has only {fewest} patients, too few "
                f"for --folds {options.folds}: use fewer folds, or label more embryos."
            )
