"""`export`: a model as ONNX, with a description of what it takes and gives."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embryo_dist import __version__
from embryo_dist.config.evaluation import ExportConfig
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError
from embryo_dist.files import atomic, make_folder, write_text
from embryo_dist.formatting import framing
from embryo_dist.inference.ensemble import open_model
from embryo_dist.inference.export_encoder import export_encoder
from embryo_dist.models.encoder import as_images
from embryo_dist.models.features import over_symmetries
from embryo_dist.models.saved import Card, Model
from embryo_dist.outputs import EXPORT, check_output
from embryo_dist.targets.binary import Binary
from embryo_dist.terminal import say

TOLERANCE = 1e-3


class _Scorer(nn.Module):
    """Stored pixels in, probabilities out: all that follows the crop is in the graph."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.activate(over_symmetries(self.model, as_images(pixels)))[0]


def export(config: ExportConfig) -> Path:
    """Write model.onnx and model.json, once ONNX Runtime agrees with the model. Returns the first."""
    if config.encoder:
        return export_encoder(config.run, config.out)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("`export` needs ONNX: install embryo-dist's `onnx` extra.")
    import onnxruntime

    model = open_model(config.run)
    check_output(EXPORT, config.out)
    make_folder(config.out)
    say(f"Converting {model.card.backbone}, and checking it in ONNX Runtime.")
    scorer, stored = _Scorer(model).eval(), model.card.preprocessing
    shape = (3, stored.size, stored.size, stored.channels)
    pixels = np.random.default_rng(0).integers(96, 160, shape, dtype=np.uint8)
    description = json.dumps(_describe(model.card), indent=2, ensure_ascii=False)
    graph = _graph(scorer, torch.from_numpy(pixels[:2]), description)  # Checked at another batch size.

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(None, {"pixels": pixels})
    with torch.no_grad():
        gap = np.abs(theirs - scorer(torch.from_numpy(pixels)).numpy()).max()
    if not gap <= TOLERANCE:
        raise UserError(
            f"In ONNX this {model.card.backbone} gives scores that are off by {gap:.2g}: use `predict`."
        )
    path = config.out / "model.onnx"
    with atomic(path) as scratch:
        scratch.write_bytes(graph)
    write_text(path.with_suffix(".json"), description + "\n")
    say(f"Wrote {path}. model.json, beside it, describes its input and output.")
    return path


def _graph(scorer: _Scorer, example: Tensor, description: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                scorer,
                (example,),
                input_names=["pixels"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "embryos"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError:
            raise UserError(
                f"torch cannot write {scorer.model.card.backbone} as ONNX: use `predict`."
            ) from None
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    proto.metadata_props.add(key="embryo-dist", value=description)
    graph: bytes = proto.SerializeToString()
    return graph


def _describe(card: Card) -> dict[str, Any]:
    stored, (target,) = card.preprocessing, card.targets
    return {
        "embryo-dist": __version__,
        "task": target.name,
        "hpi": card.hpi,
        "classes": target.classes,
        "positive": target.classes[-1],
        "calibrated": target.calibrated,
        **(
            {
                "threshold": target.threshold,
                "call": "positive where its probability is at least the threshold",
            }
            if isinstance(target, Binary)
            else {
                "prevalence": to_values(target.with_mean_rule([target]))["prevalence"],
                "call": "the class with the highest probability / prevalence",
            }
        ),
        "input": {
            "name": "pixels",
            "type": "uint8",
            "shape": ["embryos", stored.size, stored.size, stored.channels],
            "channels": "red, green, blue" if stored.colour else "grey focal planes, rising",
            "content": f"{framing(stored, card.hpi)}: a sample as `shards build` stores it",
        },
        "output": {"name": "probabilities", "type": "float32", "shape": ["embryos", len(target.classes)]},
        "in_the_graph": "scaling, normalisation, the mean over 8 flips and quarter turns, calibration",
        "preprocessing": to_values(stored) | {"hpi": card.hpi},
    }
