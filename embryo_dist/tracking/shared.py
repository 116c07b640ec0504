"""All that W&B learns of a run besides its metrics lines: options without paths, figures without embryos."""

import dataclasses
import re
from typing import Any

from embryo_dist.config.schema import to_values
from embryo_dist.config.training import Execution, Recipe, TrainConfig
from embryo_dist.runs import Run


def shared_options(config: TrainConfig) -> dict[str, Any]:
    """The recipe and its execution. A path can hold an identifier, so none is kept."""
    values = to_values(config)
    options = {
        field.name: values[field.name] for part in (Recipe, Execution) for field in dataclasses.fields(part)
    }
    published = re.fullmatch(r"[\w.-]+(?<!\.safetensors)", str(config.backbone))
    return options | {
        "backbone": config.backbone if published else "local-file",
        "init": config.init is not None,
        "albumentations": list(config.albumentations or ()),
    }


def final_figures(run: Run) -> dict[str, Any]:
    return {"summary": {}, "points": [], "confusion": None}
