"""Options and metrics as a person reads them."""

from typing import Any

METRICS = ("accuracy", "precision", "sensitivity", "specificity", "f1", "auc")
"""In the order of Payá et al.'s tables."""


def shown(value: Any) -> str:
    if value is None or value in ([], ()):
        return "none"
    if isinstance(value, list | tuple):
        return " ".join(map(shown, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
