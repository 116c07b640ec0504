"""`export`: a model as ONNX, with a description of what it takes and gives."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist import __version__
from embryo_dist.config.evaluation import ExportConfig
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError
from embryo_dist.files import atomic, make_folder, write_text
from embryo_dist.formatting import framing
from embryo_dist.inference.ensemble import mean_targets, open_models
from embryo_dist.inference.export_encoder import export_encoder
from embryo_dist.models.encoder import as_images
from embryo_dist.models.features import over_symmetries
from embryo_dist.models.saved import Card, Model
from embryo_dist.outputs import EXPORT, check_output
from embryo_dist.runs import find_models
from embryo_dist.targets.scores import prefixes
from embryo_dist.targets.target import Target
from embryo_dist.terminal import say

TOLERANCE = 1e-3
MOST_BYTES = 2**31
"""Of one ONNX file."""


class _Scorer(nn.Module):
    """Stored pixels in, each target's outputs out: all that follows the crop is in the graph."""

    def __init__(self, models: list[Model]) -> None:
        super().__init__()
        self.models, self.card = nn.ModuleList(models), models[0].card

    def forward(self, pixels: Tensor, covariates: Tensor | None = None) -> tuple[Tensor, ...]:
        models = cast(list[Model], self.models)
        encoders = dict.fromkeys(model.encoder for model in models)
        features = {encoder: over_symmetries(encoder, as_images(pixels)) for encoder in encoders}
        each = [
            model.activate(model.classifier(model.inputs(features[model.encoder], covariates)))
            for model in models
        ]
        return tuple(torch.stack(outputs).mean(0) for outputs in zip(*each, strict=True))


def export(config: ExportConfig) -> Path:
    """Write model.onnx and model.json, once ONNX Runtime agrees with the model. Returns the first."""
    if config.encoder:
        return export_encoder(config.run, config.out)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("`export` needs ONNX: install embryo-dist's `onnx` extra.")
    import onnxruntime

    models = open_models(find_models(config.run), torch.device("cpu"))
    scorer, card = _Scorer(models).eval(), models[0].card
    if (size := sum(parameter.nbytes for parameter in scorer.parameters())) >= MOST_BYTES:
        raise UserError(
            f"{config.run} has {size / 2**30:.1f} GiB of weights, and an ONNX file holds 2: use `predict`"
            f"{', or export one fold' * (len(models) > 1)}."
        )
    check_output(EXPORT, config.out)
    make_folder(config.out)
    say(f"Converting {card.backbone}, and checking it in ONNX Runtime.")
    stored, targets = card.preprocessing, mean_targets([model.card for model in models])
    shape = (3, stored.size, stored.size, stored.channels)
    inputs: dict[str, np.ndarray] = {
        "pixels": np.random.default_rng(0).integers(96, 160, shape, dtype=np.uint8)
    }
    if card.covariates:
        usual = [0 if each.categories else each.mean[0] + each.std for each in card.covariates]
        inputs["covariates"] = np.array([usual, np.full(len(usual), np.nan), usual], np.float32)
    description = json.dumps(_describe(card, targets), indent=2, ensure_ascii=False)
    example = {name: torch.from_numpy(values[:2]) for name, values in inputs.items()}
    graph = _graph(scorer, example, _output_names(targets), description)  # Checked at another batch size.

    theirs = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)
    with torch.no_grad():
        ours = torch.cat(scorer(*map(torch.from_numpy, inputs.values())), 1).numpy()
    gap = (np.abs(np.hstack(theirs) - ours) / np.abs(ours).clip(min=1)).max()
    if not gap <= TOLERANCE:
        raise UserError(
            f"In ONNX this {card.backbone} gives scores that are off by {gap:.2g}: use `predict`."
        )
    path = config.out / "model.onnx"
    with atomic(path) as scratch:
        scratch.write_bytes(graph)
    write_text(path.with_suffix(".json"), description + "\n")
    say(f"Wrote {path}. model.json, beside it, describes its input and output.")
    return path


def _graph(scorer: _Scorer, example: dict[str, Tensor], outputs: list[str], description: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                scorer,
                tuple(example.values()),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=({0: "embryos"},) * len(example),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError:
            raise UserError(f"torch cannot write {scorer.card.backbone} as ONNX: use `predict`.") from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    proto.metadata_props.add(key="embryo-dist", value=description)
    graph: bytes = proto.SerializeToString()
    return graph


def _output_names(targets: list[Target]) -> list[str]:
    return [prefix + target.output for prefix, target in zip(prefixes(targets), targets, strict=True)]


def _describe(card: Card, targets: list[Target]) -> dict[str, Any]:
    stored = card.preprocessing
    tasks = {
        target.name: {
            "kind": target.kind,
            "classes": target.classes,
            "positive": target.positive,
            "calibrated": target.calibrated,
            **target.rule,
            "output": {"name": name, "type": "float32", "shape": ["embryos", target.width]},
        }
        for target, name in zip(targets, _output_names(targets), strict=True)
    }
    covariates = {
        "name": "covariates",
        "type": "float32",
        "shape": ["embryos", len(card.covariates)],
        "columns": {each.name: each.categories or "a number" for each in card.covariates},
        "content": "for each column the number, or the category's index; NaN where it is missing",
    }
    return {
        "embryo-dist": __version__,
        **({"task": targets[0].name, **tasks[targets[0].name]} if len(tasks) == 1 else {"tasks": tasks}),
        "hpi": card.hpi,
        "input": {
            "name": "pixels",
            "type": "uint8",
            "shape": ["embryos", stored.size, stored.size, stored.channels],
            "channels": "red, green, blue" if stored.colour else "grey focal planes, rising",
            "content": f"{framing(stored, card.hpi)}: a sample as `shards build` stores it",
        },
        **({"covariates": covariates} if card.covariates else {}),
        "in_the_graph": "scaling, normalisation, the mean over 8 flips and quarter turns, calibration",
        "preprocessing": to_values(stored) | {"hpi": card.hpi},
    }
