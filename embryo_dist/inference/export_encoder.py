"""`export --encoder`: the bare encoder, as a folder that timm or transformers loads."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from embryo_dist import __version__
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks import cbr, timm_models, transformers_models
from embryo_dist.models.saved import BARE_ENCODER, load_model
from embryo_dist.outputs import ENCODER, check_output
from embryo_dist.runs import find_model
from embryo_dist.terminal import say

Files = dict[str, dict[str, Any]]
"""JSON files by name."""


def export_encoder(run: Path, out: Path) -> Path:
    file = find_model(run).file
    check_output(ENCODER, out, [file])
    encoder = load_model(file).encoder
    if encoder.backbone in cbr.SHAPES:
        raise UserError(f"timm has no {encoder.backbone}: use `embryo_dist.load_model(RUN).encoder`.")
    if isinstance(encoder.net, transformers_models.Network):
        (tensors, files), call = (
            _for_transformers(encoder),
            f"transformers.AutoModel.from_pretrained({str(out)!r})",
        )
    else:
        (tensors, files), call = (
            _for_timm(encoder),
            f"timm.create_model({f'local-dir:{out}'!r}, pretrained=True)",
        )
    BARE_ENCODER.save(out / "model.safetensors", tensors, format="pt")
    for name, values in files.items():
        write_text(out / name, json.dumps({"embryo-dist": __version__} | values, indent=2) + "\n")
    say(f"Wrote the encoder. Load it with {call}.")
    return out


def _for_timm(encoder: Encoder) -> tuple[dict[str, Tensor], Files]:
    architecture, channels = encoder.architecture or timm_models.by_name(encoder.backbone), len(encoder.mean)
    published = encoder.net.pretrained_cfg
    config = {
        "architecture": architecture.name.partition(".")[0],
        "num_classes": 0,
        "model_args": timm_models.arguments(architecture, channels, encoder.size),
        "pretrained_cfg": {key: published[key] for key in timm_models.PRETRAINED_CFG_KEYS if key in published}
        | {
            "input_size": [channels, encoder.size, encoder.size],
            "crop_pct": 1.0,
            "mean": encoder.mean.flatten().tolist(),
            "std": encoder.std.flatten().tolist(),
        },
    }
    return encoder.net.state_dict(), {"config.json": config}


def _for_transformers(encoder: Encoder) -> tuple[dict[str, Tensor], Files]:
    # `save_pretrained` gives the tensors the names that all releases of transformers read.
    with tempfile.TemporaryDirectory() as scratch, transformers_models.quiet():
        encoder.net.model.save_pretrained(scratch)
        tensors = safetensors.torch.load(Path(scratch, "model.safetensors").read_bytes())
        config = json.loads(Path(scratch, "config.json").read_text())
    preprocessor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": encoder.size, "width": encoder.size},
        "image_mean": encoder.mean.flatten().tolist(),
        "image_std": encoder.std.flatten().tolist(),
    }
    return tensors, {"config.json": config, "preprocessor_config.json": preprocessor}
