"""All that W&B learns of a run besides metrics.jsonl: options without paths, results without embryos."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.schema import to_values
from embryo_dist.config.training import Execution, Recipe, TrainConfig
from embryo_dist.runs import Run
from embryo_dist.tables import read_table

ROC_STEPS = 20
FEWEST_IN_A_BIN = 5  # A smaller bin of the calibration curve would all but give one embryo's score.


def shared_options(config: TrainConfig) -> dict[str, Any]:
    """The recipe and its execution. A path or a value of `where` can hold an identifier, so none is kept."""
    values = to_values(config)
    options = {
        field.name: values[field.name] for part in (Recipe, Execution) for field in dataclasses.fields(part)
    }
    published = re.fullmatch(r"(hf-hub:)?([\w.-]+/)?[\w.-]+(?<!\.safetensors)", str(config.backbone))
    return options | {
        "backbone": config.backbone if published else "local-file",
        "where": [condition.partition("=")[0] for condition in config.where],
        "init": config.init is not None,
        "weights": config.weights is not None,
        "albumentations": list(config.albumentations or ()),
    }


def final_metrics(run: Run) -> dict[str, Any]:
    """The metrics, the points of the test split's ROC and calibration curves, and its confusion matrix."""
    results = run.results()
    blocks = {"": results} | {f"{task}_": block for task, block in results.get("tasks", {}).items()}
    summary = {
        f"{split}/{prefix}{name}": value
        for prefix, block in blocks.items()
        for split in ("val", "test")
        for name, value in (block.get(split) or {}).items()
        if isinstance(value, float)
    }
    if not (test := results.get("test")) or not test["counts"]:  # No labels, several tasks, or a number.
        return {"summary": summary, "points": [], "confusion": None}
    classes = list(test["counts"])
    calibration = [
        {"calibration/predicted": group["score"], "calibration/observed": group["observed"]}
        for group in test["reliability"]
        if group["embryos"] >= FEWEST_IN_A_BIN
    ]
    confusion = pd.DataFrame(test["confusion"], classes, [f"predicted {name}" for name in classes])
    return {
        "summary": summary,
        "points": _roc(run, classes) + calibration if results["positive"] else [],
        "confusion": confusion.to_html(),
    }


def _roc(run: Run, classes: list[str]) -> list[dict[str, float]]:
    """The curve at fixed false positive rates: its own corners would list the embryos one by one."""
    test = read_table(run.predictions_file).query("split == 'test' and label in @classes")
    score, is_positive = (
        test["score"].to_numpy(object).astype(float),
        (test["label"] == classes[-1]).to_numpy(),
    )
    if is_positive.all() or not is_positive.any():
        return []
    cuts = np.append(np.sort(score[~is_positive])[::-1], -np.inf)  # Above cuts[k] lie k negatives.
    allowed = np.arange(ROC_STEPS + 1) * (len(cuts) - 1) // ROC_STEPS
    return [
        {
            "roc/false_positive_rate": point / ROC_STEPS,
            "roc/true_positive_rate": np.mean(score[is_positive] > cut).item(),
        }
        for point, cut in enumerate(cuts[allowed])
    ]
