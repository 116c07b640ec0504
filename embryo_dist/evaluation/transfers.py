"""Transferred embryos apart from discarded ones, which are easy negatives, and the transfers themselves."""

from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.evaluation.metrics import estimates, measure, spans_folds
from embryo_dist.stats.bootstrap import resample, tabulate
from embryo_dist.stats.concordance import weighted_auc
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis
from embryo_dist.targets.transfer import Transfer


def without_discarded(scores: Scores) -> Scores:
    """All of them, unless the target is a transfer's outcome."""
    if not isinstance(scores.target, Transfer):
        return scores
    return scores.take((scores.samples[scores.target.transfer] != "").to_numpy())


def assess_transfers(scores: Scores, target: Transfer) -> dict[str, Any]:
    """`scores` include the embryos that share an outcome."""
    scores = scores.take((scores.samples[target.name] != "").to_numpy())
    moved = (scores.samples[target.transfer] != "").to_numpy()
    transferred, discarded = scores.take(moved), scores.score[~moved]
    places, _, _ = target.transfers(transferred.samples)
    whole = transferred.take(places[places >= 0])
    return {
        "transferred": measure(transferred.labelled()),
        "shared": int(np.isnan(whole.labels).sum()),
        "incomplete": len(transferred) - len(whole),
        "discarded": {
            "embryos": len(discarded),
            "mean_score": discarded.mean().item() if len(discarded) else None,
        },
        "by_transfer": _by_transfer(whole, target),
    }


def _by_transfer(scores: Scores, target: Transfer) -> dict[str, Any]:
    """How well the chance that any of a transfer's embryos implants tells the transfers in which one did."""
    table = pd.DataFrame({"fails": 1 - scores.score, "implanted": scores.labels != 0}, scores.samples.index)
    by_transfer = table.groupby([scores.samples["patient"], scores.samples[target.transfer]])
    chance, implanted = 1 - by_transfer["fails"].prod().to_numpy(), by_transfer["implanted"].any()
    patients, implanted = implanted.index.get_level_values(0), implanted.to_numpy(bool)
    draws = resample(
        patients,
        lambda weights: {
            "auc": weighted_auc(implanted, chance, weights),
            "overestimate": weights @ (chance - implanted) / weights.sum(1),
        },
        halved=spans_folds(scores),
    )
    rarer = min(patients[side].nunique() for side in (implanted, ~implanted))
    bases = {
        "auc": Basis(rarer, "all transfers have one outcome", np.inf),
        "overestimate": Basis(patients.nunique(), "there are no transfers"),
    }
    return {**tabulate(estimates(draws, bases)), "transfers": len(chance), "implanted": int(implanted.sum())}
