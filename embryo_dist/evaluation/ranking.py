"""Choosing among one treatment cycle's embryos, which is a different aim from predicting an outcome."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from embryo_dist.stats.bootstrap import (
    Estimate,
    Floats,
    estimate,
    estimate_share,
    mean_draws,
    resample,
    tabulate,
)
from embryo_dist.stats.concordance import pairs_within
from embryo_dist.targets.scores import Scores, cycles

NO_CHOICE = "no cycle has embryos with different labels"


def choices(scores: Scores, score: Floats) -> pd.DataFrame:
    """How `score` does in each cycle that has a better embryo and a worse."""
    cycle = cycles(scores.samples)
    ordered, pairs = pairs_within(cycle, scores.observed, score)
    table = pd.DataFrame({"patient": scores.patients, "label": scores.observed, "score": score})
    best, top = (table[name] == table.groupby(cycle)[name].transform("max") for name in ("label", "score"))
    table = table.assign(ordered=ordered, pairs=pairs, best=best, top=best.astype(float).where(top))
    # Embryos tied at the top are picked from at random.
    each = table.groupby(cycle).agg(
        {"patient": "first", "ordered": "sum", "pairs": "sum", "best": "mean", "top": "mean"}
    )
    return each[each["pairs"] > 0]


def choice_draws(each: pd.DataFrame) -> dict[str, Floats]:
    ordered, pairs, top = (each[name].to_numpy(float) for name in ("ordered", "pairs", "top"))
    return resample(
        each["patient"],
        lambda weights: {
            "concordance": weights @ ordered / (weights @ pairs),
            "top_positive": weights @ top / weights.sum(1),
        },
    )


def ranking(scores: Scores) -> dict[str, Any]:
    each = choices(scores, scores.score)
    patients = each["patient"].nunique()
    return {
        **tabulate({
            name: estimate_share(draws, patients, NO_CHOICE) for name, draws in choice_draws(each).items()
        }),
        "top_positive_by_chance": float(each["best"].mean()) if len(each) else None,
        "cycles": len(each),
        "by": "cycle" if "cycle" in scores.samples and (scores.samples["cycle"] != "").any() else "patient",
    }  # fmt: skip


def kendalls_w(scores: Floats) -> float:
    """How alike the rows of `scores` [runs, embryos] rank the embryos, from 0 to 1; NaN if all are tied."""
    ranks = rankdata(scores, axis=1)
    spread = ranks.var(1).mean()
    return float(ranks.mean(0).var() / spread) if spread else np.nan


def agreement(runs: list[Scores]) -> dict[str, Any]:
    """Kendall's W between runs that scored the same samples: over them all, and its mean within a cycle."""
    first, scores = runs[0], np.stack([run.score for run in runs])
    members = pd.Series(first.patients).groupby(cycles(first.samples)).indices.values()
    each = pd.DataFrame(
        [(first.patients[rows[0]], kendalls_w(scores[:, rows])) for rows in members if len(rows) > 1],
        columns=["patient", "w"],
    ).dropna()
    draws = mean_draws(each["patient"], each["w"])
    overall = kendalls_w(scores) if len(first) else np.nan
    estimates = {
        "within_cycles": estimate(draws, each["patient"].nunique(), "no cycle has two embryos to rank"),
        "overall": Estimate(None, reason="no two scores differ") if np.isnan(overall) else Estimate(overall),
    }
    return {**tabulate(estimates), "by_chance": 1 / len(runs), "cycles": len(each)}
