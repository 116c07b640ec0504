"""How far each model's prediction moves under a perturbation, and whether one moves further."""

import numpy as np
import pandas as pd
import scipy.stats
from numpy.typing import NDArray
from torch import Tensor

ROUNDING = 1e-6
"""Two changes of an fp32 probability that differ by less than this are a tie."""


def change(logits: Tensor, perturbed_logits: Tensor) -> Tensor:
    """|f(x) - f(perturbed x)| for the score of two classes; with more, all the probability that moved."""
    return (logits.double().softmax(1) - perturbed_logits.double().softmax(1)).abs().sum(1) / 2


def by_patient(changes: pd.DataFrame) -> pd.DataFrame:
    """Average each patient's samples, which are not independent, into one paired observation."""
    grouped = changes.groupby(["perturbation", "strength", "patient"], sort=False, as_index=False)
    means = grouped[["change_a", "change_b"]].mean()
    difference = means["change_a"] - means["change_b"]
    return means.assign(difference=difference.where(difference.abs() >= ROUNDING, 0.0))


def summarise(patients: pd.DataFrame) -> pd.DataFrame:
    """sensitivity.csv from `by_patient`'s table. A positive difference means that A is the more sensitive."""
    table = pd.DataFrame(
        {
            "perturbation": name,
            "strength": strength,
            **signed_rank(paired["difference"].to_numpy()),
            "median_change_a": paired["change_a"].median(),
            "median_change_b": paired["change_b"].median(),
            "patients": len(paired),
        }
        for (name, strength), paired in patients.groupby(["perturbation", "strength"], sort=False)
    )
    table.insert(table.columns.get_loc("p_value") + 1, "p_holm", holm(table["p_value"].to_numpy()))
    return table


def signed_rank(differences: NDArray[np.float64]) -> dict[str, float]:
    """The median and its distribution-free 95% interval, Wilcoxon's test, the rank-biserial correlation."""
    low, high = scipy.stats.quantile_test(differences).confidence_interval()  # NaN under 6 patients.
    untied = differences[differences != 0]
    ranks = scipy.stats.rankdata(np.abs(untied))
    return {
        "median_difference": np.median(differences),
        "low": low,
        "high": high,
        "p_value": scipy.stats.wilcoxon(differences).pvalue if len(untied) else 1.0,
        "effect_size": ranks @ np.sign(untied) / ranks.sum() if len(untied) else 0.0,
    }


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Holm's step-down correction, which bounds the chance of any false finding among all the tests."""
    order = np.argsort(p_values)
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
