"""timm's networks, without their classifiers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError, in_a_line
from embryo_dist.models.networks import cbr
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.networks.state_dicts import check_fit, misfit, read_state_dict

PRETRAINED_CFG_KEYS = ("mean", "std", "input_size", "fixed_input_size", "first_conv", "classifier")
_NOT_ARCHITECTURE = ("pretrained", "checkpoint_path", "cache_dir", "features_only")


def check_name(name: str) -> None:
    if not timm.is_model(name):
        raise UserError(f"There is no backbone {name}: {nearest(name, [*cbr.SHAPES, *timm.list_models()])}")


def read_config(config: dict[str, Any]) -> Architecture:
    """From the config.json of a timm model, leaving out its labels and any path or address."""
    published = config.get("pretrained_cfg", config)  # Early ones are flat.
    arguments = config.get("model_args") or {}
    return Architecture(
        library="timm",
        name=config["architecture"],
        arguments={key: value for key, value in arguments.items() if not key.startswith(_NOT_ARCHITECTURE)},
        pretrained_cfg={key: published[key] for key in PRETRAINED_CFG_KEYS if key in published},
    )


def by_name(name: str) -> Architecture:
    return Architecture(library="timm", name=name, arguments={}, pretrained_cfg={})


def arguments(architecture: Architecture, channels: int, size: int) -> dict[str, Any]:
    """Those of `timm.create_model` for the bare network on such images."""
    check_name(architecture.name)
    published = timm.get_pretrained_cfg(architecture.name)
    sized = (published and published.fixed_input_size) or "img_size" in architecture.arguments
    return architecture.arguments | {"in_chans": channels} | ({"img_size": size} if sized else {})


def create(
    architecture: Architecture, channels: int, size: int, state: dict[str, Tensor] | None = None
) -> Any:
    """timm fits a `state` to other channels and sizes, and converts the keys of the original releases."""
    source = {"state_dict": state, "custom_load": False} if state else {}
    net = timm.create_model(
        architecture.name,
        pretrained=bool(state),
        pretrained_cfg_overlay=architecture.pretrained_cfg | source,
        **arguments(architecture, channels, size) | {"num_classes": 0},
    )
    net.pretrained_cfg.pop("state_dict", None)
    if isinstance(net, timm.models.VGG):
        net.pre_logits.fc1.__class__ = _Dense
    for module in net.modules():
        if hasattr(module, "attention_bias_cache"):
            module.register_forward_hook(_forget_biases)
    return net


def load(architecture: Architecture, channels: int, size: int, file: Path) -> tuple[Any, set[str]]:
    """The network with the weights of `file`, and the names of what else the file holds."""
    with torch.device("meta"):
        expected = create(architecture, channels, size).state_dict().keys()
    state, beside = read_state_dict(file, expected)
    try:
        with _load_results() as results:
            net = create(architecture, channels, size, state)
    except Exception as error:  # A tensor of another shape, met by torch or by one of timm's converters.
        mismatch = [line.strip(" \t.") for line in str(error).splitlines() if "size mismatch" in line]
        raise misfit(file, architecture.name, mismatch[0] if mismatch else in_a_line(error)) from None
    return net, beside | check_fit(file, architecture.name, *results[-1])


@contextmanager
def _load_results() -> Iterator[list[Any]]:
    """The missing and unexpected keys, which timm only logs, of each module made here, outermost last."""
    results: list[Any] = []
    with ExitStack() as stack:

        def watch(module: nn.Module, *_: object) -> None:
            stack.enter_context(
                module.register_load_state_dict_post_hook(lambda _, keys: results.append(keys))
            )

        stack.enter_context(register_module_module_registration_hook(watch))
        logger = logging.getLogger("timm")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield results


def _forget_biases(attention: Any, *_: object) -> None:
    """In eval mode, timm before 1.1 keeps the biases of LeViT and its kin however the weights change."""
    attention.attention_bias_cache.clear()


class _Dense(nn.Conv2d):
    """timm has VGG's first dense layer as a 7×7 convolution, which on a CPU is six times slower."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] != self.kernel_size:
            return super().forward(maps)
        inputs, weight = (tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (maps, self.weight))
        return nn.functional.linear(inputs, weight, self.bias)[:, :, None, None]
