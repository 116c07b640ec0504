"""Implantation, when the outcome belongs to a transfer and not to each of its embryos.

An embryo's cell is its class if none or all of its transfer implanted. Otherwise it says how many did, as
`1 of 2`, or as `1+ of 2` for at least one. Such embryos have no label, and count through the likelihood.
"""

import re
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.stats.fitting import Loss, fit_linear
from embryo_dist.targets import ordered
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.columns import as_numbers, column
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import FEWEST_OF_A_CLASS, FREEDOM, Levels

MOST_EMBRYOS = 8
DISCARDED = ("discard", "discarded")
SHARED = "shared outcome"
_SHARED = re.compile(r"^(\d+)(\+?) of (\d+)$")


@record
class Transfer(Binary):
    kind: str = "transfer"
    transfer: str
    """The column that names each embryo's transfer, among its patient's. It is blank for the discarded."""

    def cells(self, shards: Shards) -> pd.Series:
        samples = shards.samples.assign(
            transfer_=column(shards.samples, self.transfer), outcome=super().cells(shards)
        )
        embryos = samples.drop_duplicates("embryo").set_index("embryo")
        given, moved = _read_outcomes(embryos["outcome"], self.classes), embryos["transfer_"] != ""
        if (given[~moved] > 0).any():
            raise UserError(
                f"Embryo {given[~moved].idxmax()} implanted, and has no {self.transfer}: name each transfer, "
                "and leave that column blank only for embryos that were not transferred."
            )
        if shards.manifest.group_by == "embryo" and embryos["transfer_"][moved].duplicated().any():
            raise UserError(
                "These shards are split by embryo, so a transfer's embryos may lie in different splits: "
                "build them with a `patient` column, which may be the transfer's id."
            )
        keys = [embryos["patient"], embryos["transfer_"].where(moved, "\0" + embryos.index)]
        size = given.groupby(keys).transform("size") + _rejected(shards, embryos, self.transfer)
        if (size > MOST_EMBRYOS).any():
            raise UserError(
                f"One {self.transfer} has {size.max()} embryos, and a transfer has at most {MOST_EMBRYOS}: "
                "leave that column blank for embryos that were not transferred."
            )
        count, exact = _implantations(given, keys, size, self.name)
        shared = count.astype("Int64").astype(str) + np.where(exact, "", "+") + " of " + size.astype(str)
        cells = np.select(
            [count.isna(), count >= size, count > 0], ["", self.classes[1], shared], self.classes[0]
        )
        unknown = (count == 0) & ~exact
        return samples["embryo"].map(pd.Series(cells, embryos.index).mask(unknown, ""))

    def labels(self, samples: pd.DataFrame) -> Floats:
        return super().labels(samples[[self.name]].replace(_SHARED, "", regex=True))

    def tally(self, cells: pd.Series) -> dict[str, int]:
        return super().tally(cells) | {SHARED: int(cells.str.match(_SHARED).sum())}

    def levels(self, samples: pd.DataFrame) -> Levels:
        """An embryo that may have implanted lies between those that did and those that did not."""
        shared = samples[self.name].str.match(_SHARED)
        return Levels.of(np.where(shared, 1, 2 * self.labels(samples)), ordered.affinity(3))

    def transfers(self, samples: pd.DataFrame) -> tuple[Indices, Indices, Indices]:
        """Of each transfer whose embryos are all here: their places, and the least and most that implanted.

        The places are [transfers, embryos], padded with -1. An embryo with a label stands alone.
        """
        labels, (least, more, size) = (
            self.labels(samples),
            samples[self.name].str.extract(_SHARED).to_numpy().T,
        )
        alone, shared = np.flatnonzero(~np.isnan(labels)), np.flatnonzero(pd.notna(size))
        groups = (
            samples.iloc[shared].groupby(["patient", self.transfer.lower()]).indices.values()
            if len(shared)
            else ()
        )
        whole = [shared[group] for group in groups if len(group) == int(size[shared[group[0]]])]
        places = np.full((len(alone) + len(whole), max(map(len, whole), default=1)), -1)
        places[: len(alone), 0] = alone
        for row, members in zip(places[len(alone) :], whole, strict=True):
            row[: len(members)] = members
        first = places[len(alone) :, 0]
        bounds = (least[first], np.where(more[first] == "+", size[first], least[first]))
        low, high = (np.r_[labels[alone], bound].astype(np.int64) for bound in bounds)
        return places, low, high

    def log_likelihood(self, samples: pd.DataFrame) -> Loss:
        """From each embryo's log-odds to each transfer's log-likelihood. Embryos implant independently."""
        places, least, most = map(torch.from_numpy, self.transfers(samples))
        counts = torch.arange(places.shape[1] + 1)
        allowed = (least[:, None] <= counts) & (counts <= most[:, None])

        def of(log_odds: Tensor) -> Tensor:
            chances = (counts == 0).to(log_odds.dtype).expand(len(places), -1)  # Of each number so far.
            for embryo in (log_odds[places].clamp(-30, 30).sigmoid() * (places >= 0)).T[:, :, None]:
                chances = chances * (1 - embryo) + F.pad(chances[:, :-1], (1, 0)) * embryo
            return (chances * allowed).sum(1).log()

        return of

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        likelihood = self.log_likelihood(samples)
        weight, bias = fit_linear(
            inputs,
            lambda odds, bias: -likelihood(odds + bias).sum(),
            biases=1,
            variance=FREEDOM / inputs.shape[1],
        )
        return np.outer([-0.5, 0.5], weight), np.array([-0.5, 0.5]) * bias

    def too_few(self, samples: pd.DataFrame) -> str | None:
        places, least, most = self.transfers(samples)
        fewest = min((least > 0).sum(), (most < (places >= 0).sum(1)).sum())
        return (
            None
            if fewest >= FEWEST_OF_A_CLASS
            else f"fewer than {FEWEST_OF_A_CLASS} implantations or failures"
        )

    def calibration_loss(self, samples: pd.DataFrame) -> Loss:
        """As if two more embryos were spread over all scores, one implanting: none is then certain."""
        likelihood = self.log_likelihood(samples)
        return lambda logits: (
            -(likelihood(logits[:, 1] - logits[:, 0]).sum() + logits.log_softmax(1).mean(0).sum())
            / len(samples)
        )

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        """Calibrated scores average to the share that implanted, which the labels alone do not give."""
        if sensitivity and (scores.labels == 1).any():
            return super().with_rule(scores.labelled(), sensitivity)
        return replace(self, threshold=float(scores.score.mean()))


def as_counts(cells: pd.Series) -> pd.Series | None:
    """The outcomes as numbers, if they are. A percentage becomes a share."""
    numbers = as_numbers(cells.replace(DISCARDED, "0").str.removesuffix("%"))
    return None if numbers is None else numbers / np.where(cells.str.endswith("%"), 100, 1)


def _read_outcomes(cells: pd.Series, classes: tuple[str, ...]) -> pd.Series:
    if set(cells) <= {"", *classes, *DISCARDED}:
        return cells.map(dict.fromkeys(DISCARDED, 0.0) | {classes[0]: 0.0, classes[1]: 1.0}).astype(float)
    if (counts := as_counts(cells)) is None or (counts < 0).any() or (counts > MOST_EMBRYOS).any():
        raise UserError(
            f"With --transfer, outcomes are {classes[1]} and {classes[0]}, the number of embryos that "
            f"implanted, or their share, and one is {max(set(cells) - set(classes))}: correct the table."
        )
    return counts


def _implantations(
    given: pd.Series, keys: list[pd.Series], size: pd.Series, name: str
) -> tuple[pd.Series, pd.Series]:
    """For each embryo, the least number that implanted in its transfer, and whether that is exact."""
    by_transfer, exact = given.groupby(keys), pd.Series(True, given.index)
    shares, counts = (given % 1 > 0).any(), (given > 1).any()
    if (by_transfer.nunique() > 1).any() and not (shares or counts):  # An outcome for each embryo.
        known = by_transfer.transform("count")
        return by_transfer.transform("sum").where(known > 0), known == size
    if (by_transfer.nunique() > 1).any() or (shares and counts):
        raise UserError(
            f"Column {name} mixes numbers and shares, or differs within a transfer: give all of a transfer's "
            "embryos the number that implanted."
        )
    outcome = by_transfer.transform("first")
    if shares or counts:
        return (outcome * size).round() if shares else outcome, exact
    return outcome, outcome == 0  # `yes` says only that there was a pregnancy.


def _rejected(shards: Shards, embryos: pd.DataFrame, transfer: str) -> pd.Series:
    """How many of each one's transfer the build rejected. Those have no patient, so need a unique id."""
    rejected = shards.rejected().drop_duplicates("embryo")
    missing = rejected[~rejected["embryo"].isin(embryos.index)].reindex(columns=[transfer.lower()]).iloc[:, 0]
    unique = embryos.groupby("transfer_")["patient"].transform("nunique") == 1
    return embryos["transfer_"].map(missing[missing != ""].value_counts()).where(unique).fillna(0).astype(int)


TARGET = Transfer
