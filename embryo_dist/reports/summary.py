"""What a report prints in the terminal."""

from collections.abc import Mapping
from typing import Any

from embryo_dist.evaluation.results import leading
from embryo_dist.formatting import cohort
from embryo_dist.shards.manifest import Manifest
from embryo_dist.targets.target import Target
from embryo_dist.terminal import say

CALIBRATION = {"calibration_slope": "Slope", "calibration_intercept": "Intercept"}


def say_metrics(
    metrics: dict[str, Any], titles: Mapping[str, str], heading: str, manifest: Manifest, signed: bool = False
) -> None:
    """Print a block of results.json: the metrics of some samples, or the differences between two runs."""
    form = "{:+z.3f}" if signed else "{:z.3f}"
    whom = f": {cohort(metrics, manifest)}" if "patients" in metrics else ""
    say(f"{heading}{whom} ({'synthetic; ' * manifest.synthetic}95% intervals)")
    width = max(12, *map(len, titles.values()))
    for name, title in titles.items():
        value, interval = metrics[name], metrics["intervals"][name]
        beside = " to ".join(map(form.format, interval)) if interval else metrics["reasons"][name]
        say(f"  {title:{width}} {'    -' if value is None else form.format(value)}  ({beside})")


def say_target(
    target: Target, block: dict[str, Any], test: dict[str, Any], heading: str, manifest: Manifest
) -> None:
    lead = leading(test)
    say_metrics(lead, target.headline, heading + ", transferred alone" * (lead is not test), manifest)
    if within := lead["within_folds"]:
        say_metrics(within, {"mean": "AUC" if target.positive else "Concordance"}, "Within folds", manifest)
    if lead is not test:
        say_metrics(test, {"auc": "AUC"}, "With the discarded", manifest)
    if wholes := lead["aggregate"]:
        say_metrics(wholes, target.headline, f"By {wholes['by']}", manifest)
    if ablations := lead["ablations"]:
        titles = {"covariates": "Columns alone", "images": "Images alone", "both": "Both"}
        say_metrics(ablations["scores"], titles, "AUC" if target.positive else "Concordance", manifest)
    if change := block.get("recalibration"):
        say_metrics(change["before"], CALIBRATION, "Calibration before", manifest)
        say_metrics(lead, CALIBRATION, "Calibration after, cross-fitted", manifest)
    say_meaning(target, block["threshold"])
    if not block["calibration"]["fitted"]:
        say(f"Scores are not calibrated and no threshold was fitted: {block['calibration']['reason']}.")


def say_meaning(target: Target, threshold: float | None = None) -> None:
    rule = "" if threshold is None else f", predicted from a score of {threshold:.3f}"
    say(
        f"The positive class is {target.positive}{rule}."
        if target.positive
        else f"The score is {target.meaning}."
    )
