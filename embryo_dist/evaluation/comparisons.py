"""The model beside other ways to rank the same embryos: its own parts, and a clinic's grades."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.evaluation.metrics import differences, draws_of, estimates
from embryo_dist.evaluation.ranking import NO_CHOICE, choice_draws, choices
from embryo_dist.stats.bootstrap import Floats, tabulate
from embryo_dist.stats.concordance import concordance
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Basis


def ablations(scores: Scores) -> dict[str, Any]:
    """The AUC or concordance of the covariates alone, the images alone and both, and what each adds."""
    draws = _ranking_draws(scores, {**scores.ablations, "both": scores.score})
    basis = _ranking_basis(scores)
    gains = {
        "both_minus_covariates": ("both", "covariates"),
        "both_minus_images": ("both", "images"),
        "images_minus_covariates": ("images", "covariates"),
    }
    first, second = ({name: draws[pair[side]] for name, pair in gains.items()} for side in (0, 1))
    return {
        "scores": tabulate(estimates(draws, dict.fromkeys(draws, basis))),
        "differences": differences(first, second, dict.fromkeys(gains, basis)),
    }


def against(scores: Scores, grade: pd.Series, order: str | None) -> dict[str, Any]:
    """The model beside a clinic's `grade`, on the embryos that have one."""
    everyone = grade[scores.samples.index].to_numpy(float)
    graded, theirs = scores.take(~np.isnan(everyone)), everyone[~np.isnan(everyone)]

    def draws(score: Floats) -> dict[str, Floats]:
        return _ranking_draws(graded, {"auc": score}) | choice_draws(choices(graded, score))

    ours, clinic = draws(graded.score), draws(theirs)
    if order is None:  # Grade 1 may be the best. Reading it backwards would hand the model a false win.
        order = "lower is better" if clinic["auc"][0] < 0.5 else "higher is better"
        clinic = draws(-theirs) if clinic["auc"][0] < 0.5 else clinic
    choosing = Basis(choices(graded, theirs)["patient"].nunique(), NO_CHOICE, np.inf)
    bases = {"auc": _ranking_basis(graded), "concordance": choosing, "top_positive": choosing}
    return {
        "embryos": len(graded),
        "order": order,
        "model": tabulate(estimates(ours, bases)),
        "column": tabulate(estimates(clinic, bases)),
        "difference": differences(ours, clinic, bases),
    }


def _ranking_draws(scores: Scores, rankings: Mapping[str, Floats]) -> dict[str, Floats]:
    observed = scores.observed
    return draws_of(
        scores,
        lambda weights: {name: concordance(observed, each, weights) for name, each in rankings.items()},
    )


def _ranking_basis(scores: Scores) -> Basis:
    why = f"these {scores.noun}s all have one label" if len(scores) else f"there is no such {scores.noun}"
    return Basis(scores.count_rarer(), why, np.inf)
