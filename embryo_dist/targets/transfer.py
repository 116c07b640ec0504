"""Implantation, when the outcome belongs to a transfer and not to each of its embryos.

Where only some of a transfer's embryos implanted, their cells are such as `1 of 2` (see outcomes.py).
They have no label, and count through the likelihood of that number.
"""

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.stats.counts import log_probability_of_counts
from embryo_dist.stats.fitting import Loss, fit_linear
from embryo_dist.targets import ordered
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.outcomes import SHARED, read_outcomes
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import FEWEST_OF_A_CLASS, FREEDOM, Levels

PADDING, ABSENT = -1, -2
"""In place of a sample: no embryo, and an embryo of the transfer that is not among the samples."""
SUREST = 30
"""Log-odds beyond this would round to a probability of 1."""


@record
class Transfer(Binary):
    kind: str = "transfer"
    transfer: str
    """The column that names each embryo's transfer, among its patient's. It is blank for the discarded."""

    def read(self, shards: Shards) -> tuple[pd.Series, tuple[str, ...]]:
        outcomes = read_outcomes(shards, self.name, self.transfer, self.classes)
        return outcomes.cells, outcomes.notes

    def labels(self, samples: pd.DataFrame) -> Floats:
        cells = samples[self.name].mask(self._shared(samples), "")
        if unread := set(cells) - {"", *self.classes}:
            raise UserError(
                f"Column {self.name} has {min(unread)}, and an outcome is {self.classes[1]}, "
                f"{self.classes[0]}, the number that implanted or their share: correct it, or leave it out "
                "with --where."
            )
        return super().labels(cells.to_frame())

    def tally(self, cells: pd.Series) -> dict[str, int]:
        return super().tally(cells) | {"shared outcome": int(cells.str.match(SHARED).sum())}

    def levels(self, samples: pd.DataFrame) -> Levels:
        """An embryo that may have implanted lies between those that did and those that did not."""
        return Levels.of(np.where(self._shared(samples), 1, 2 * self.labels(samples)), ordered.affinity(3))

    def _shared(self, samples: pd.DataFrame) -> pd.Series:
        return samples[self.name].str.match(SHARED)

    def groups(self, samples: pd.DataFrame) -> tuple[Indices, Indices, Indices]:
        """The samples that share each outcome, [outcomes, embryos], and the least and most that implanted.

        An embryo with a label stands alone.
        """
        labels, shared = self.labels(samples), np.flatnonzero(self._shared(samples))
        alone = np.flatnonzero(~np.isnan(labels))
        found = samples[self.name].iloc[shared].str.extract(SHARED)
        least, sizes = found[["least", "size"]].to_numpy(object).astype(np.int64).T
        most = np.where(found["more"] == "+", sizes, least)
        together = samples.iloc[shared].groupby(["patient", self.transfer]).indices if len(shared) else {}

        places = np.full((len(alone) + len(together), sizes.max(initial=1)), PADDING)
        places[: len(alone), 0] = alone
        for row, members in zip(places[len(alone) :], together.values(), strict=True):
            row[: sizes[members[0]]] = ABSENT
            row[: len(members)] = shared[members]
        firsts, known = [members[0] for members in together.values()], labels[alone].astype(np.int64)
        return places, np.r_[known, least[firsts]], np.r_[known, most[firsts]]

    def transfers(self, samples: pd.DataFrame) -> tuple[Indices, Indices, Indices]:
        """Those of `groups` whose embryos are all here."""
        places, least, most = self.groups(samples)
        whole = (places != ABSENT).all(1)
        return places[whole], least[whole], most[whole]

    def rate(self, samples: pd.DataFrame) -> float:
        """The share of these embryos that is known to have implanted, kept short of 0 and 1."""
        places, least, _ = self.groups(samples)
        implanted = least * (places >= 0).sum(1) / (places != PADDING).sum(1)
        return float((implanted.sum() + 0.5) / ((places >= 0).sum() + 1))

    def log_likelihood(self, samples: pd.DataFrame) -> Loss:
        """From each embryo's log-odds to each group's log-likelihood. Embryos implant independently.

        An absent embryo implants at the mean rate: to drop its transfer would be to select by outcome.
        """
        places, least, most = map(torch.from_numpy, self.groups(samples))
        usual = self.rate(samples[samples[self.transfer] != ""]) if (places == ABSENT).any() else 0.0

        def of(log_odds: Tensor) -> Tensor:
            probabilities = log_odds.clamp(-SUREST, SUREST).sigmoid()
            # ABSENT and PADDING index these two from the end.
            probabilities = torch.cat([probabilities, log_odds.new_tensor([usual, 0])])
            return log_probability_of_counts(probabilities[places], least, most)

        return of

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        likelihood = self.log_likelihood(samples)

        def loss(projected: Tensor, bias: Tensor) -> Tensor:
            return -likelihood(projected + bias).sum()

        weight, bias = fit_linear(inputs, loss, biases=1, variance=FREEDOM / inputs.shape[1])
        halves = np.array([-0.5, 0.5])  # The log-odds are the difference of two logits.
        return np.outer(halves, weight), halves * bias

    def with_training_rule(self, samples: pd.DataFrame) -> Self:
        """This readout is not class-balanced, so few of its scores reach a half."""
        return replace(self, threshold=self.rate(samples))

    def too_few(self, samples: pd.DataFrame) -> str | None:
        places, least, most = self.groups(samples)
        fewest = min((least > 0).sum(), (most < (places != PADDING).sum(1)).sum())
        enough = fewest >= FEWEST_OF_A_CLASS
        return None if enough else f"fewer than {FEWEST_OF_A_CLASS} implantations or failures"

    def calibration_loss(self, samples: pd.DataFrame) -> Loss:
        """As if two more embryos were spread over all scores, one implanting: none is then certain."""
        likelihood = self.log_likelihood(samples)

        def loss(logits: Tensor) -> Tensor:
            two_more = logits.log_softmax(1).mean(0).sum()
            return -(likelihood(logits[:, 1] - logits[:, 0]).sum() + two_more) / len(samples)

        return loss

    def with_rule(self, scores: Scores, sensitivity: float | None) -> Self:
        """Calibrated scores average to the share that implanted, which the labels alone do not give."""
        if sensitivity and (scores.labels == 1).any():
            return super().with_rule(scores.labelled(), sensitivity)
        return replace(self, threshold=float(scores.score.mean()))


TARGET = Transfer
