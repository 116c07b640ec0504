"""The image encoders of Hugging Face transformers, built by its own classes and never by a model's code."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from timm.models import adapt_input_conv
from torch import Tensor, nn

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.networks.state_dicts import check_fit, misfit, read_state_dict


@dataclass(frozen=True)
class Family:
    features: Literal["class token", "mean token", "pooler"]
    prefix_tokens: int = 0
    """How many tokens come before the patches, besides any registers."""


FAMILIES = {
    **dict.fromkeys(
        ("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "dinov3_vit"),
        Family("class token", 1),
    ),
    "deit": Family("class token", 2),
    "ijepa": Family("mean token"),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2"), Family("pooler")),
}
"""By `model_type`."""


def read_config(config: dict[str, Any], preprocessor: dict[str, Any]) -> Architecture:
    """From a model's config.json and preprocessor_config.json."""
    if "auto_map" in config:
        raise UserError("This model brings its own code, which is never run: choose another --backbone.")
    name = config["model_type"]
    mean, std = preprocessor["image_mean"], preprocessor["image_std"]
    if not preprocessor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    return Architecture(
        library="transformers",
        name=name,
        arguments=_own_keys(name, config),
        pretrained_cfg={
            key: value if isinstance(value, list) else [value]
            for key, value in [("mean", mean), ("std", std)]
        },
    )


def create(architecture: Architecture, channels: int, size: int) -> "Network":
    config = _import(architecture.name).AutoConfig.for_model(
        architecture.name, **_own_keys(architecture.name, architecture.arguments) | {"num_channels": channels}
    )
    if architecture.name == "vit_mae":
        config.mask_ratio = 0.0
    model_class, options = _model_class(config)
    return Network(model_class(config, **options), architecture)


def load(architecture: Architecture, channels: int, size: int, file: Path) -> tuple["Network", set[str]]:
    """The network with the weights of `file`, and the names of what else the file holds."""
    with torch.device("meta"):
        empty = create(architecture, channels, size).model
    state, beside = read_state_dict(file, empty.state_dict().keys())
    stem = next(f"{name}.weight" for name, module in empty.named_modules() if isinstance(module, nn.Conv2d))
    if stem in state and state[stem].shape[1] == 3 != channels:
        state[stem] = adapt_input_conv(channels, state[stem])
    model, report = _from_state(empty.config, state)
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise misfit(file, architecture.name, f"{key} is {list(found)}, not {list(wanted)}")
    spare = check_fit(file, architecture.name, report["missing_keys"], report["unexpected_keys"])
    return Network(model, architecture), beside | spare


class Network(nn.Module):
    """Describes itself as a timm network does, so that `Encoder` treats both alike."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        super().__init__()
        config = model.config
        self.model, self.family = model, FAMILIES[architecture.name]
        self.pretrained_cfg = architecture.pretrained_cfg
        self.head_hidden_size = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.num_prefix_tokens = self.family.prefix_tokens + getattr(config, "num_register_tokens", 0)
        path, blocks = next(item for item in self.named_modules() if isinstance(item[1], nn.ModuleList))
        self.feature_info = [{"module": f"{path}.{index}"} for index in range(len(blocks))]
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.mae_patch = config.patch_size if architecture.name == "vit_mae" else None

    def forward(self, images: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self.options)
        if self.mae_patch:  # Even with none masked, ViT-MAE shuffles the patches by sorting its noise.
            places = torch.arange((images.shape[-1] // self.mae_patch) ** 2, device=images.device)
            options["noise"] = places.float().expand(images.shape[0], -1)
        outputs = self.model(images, **options)
        if self.family.features == "pooler":
            return outputs.pooler_output.flatten(1)
        tokens = outputs.last_hidden_state
        return tokens[:, 0] if self.family.features == "class token" else tokens.mean(1)

    def extra_repr(self) -> str:
        return f"transformers {_import(self.model.config.model_type).__version__}"

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """transformers renames parameters between releases, and converts the names of earlier ones."""
        inner = f"{prefix}model."
        stored = {key.removeprefix(inner): value for key, value in state.items() if key.startswith(inner)}
        if stored and stored.keys() != self.model.state_dict().keys():
            model, report = _from_state(self.model.config, stored)
            if any(report.values()):
                raise UserError("This model was saved with another release of transformers: upgrade that.")
            for key in stored:
                del state[inner + key]
            state.update(model.state_dict(prefix=inner))
        super()._load_from_state_dict(state, prefix, *rest)


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' progress bars and its tables of keys."""
    from transformers import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _own_keys(model_type: str, config: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that all families share: those hold paths and labels, or name kernels to download."""
    transformers = _import(model_type)
    own = (
        transformers.AutoConfig.for_model(model_type).to_dict().keys()
        - transformers.PreTrainedConfig().to_dict()
    )
    return {key: value for key, value in config.items() if key in own}


def _from_state(config: Any, state: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    """A model with these weights, and transformers' report of the keys that did not fit."""
    model_class, options = _model_class(config)
    with quiet():
        return model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.get_default_dtype(),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )


def _model_class(config: Any) -> tuple[Any, dict[str, bool]]:
    """And its options. A ViT's pooler is a dense layer that few checkpoints have trained."""
    model_class = _import(config.model_type).MODEL_MAPPING[type(config)]
    optional = "add_pooling_layer" in inspect.signature(model_class).parameters
    return model_class, {"add_pooling_layer": False} if optional else {}


def _import(model_type: str) -> Any:
    if model_type not in FAMILIES:
        raise UserError(
            f"A transformers model of type {model_type} cannot be an encoder: {nearest('', FAMILIES)}"
        )
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"A {model_type} encoder needs transformers: install embryo-dist's `transformers` extra."
        ) from None
    return transformers
