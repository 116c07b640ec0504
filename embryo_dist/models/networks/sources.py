"""What `--backbone` names, and where its weights are: the only downloads that the product ever makes."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from embryo_dist.errors import UserError, in_a_line
from embryo_dist.models.networks import cbr, timm_models, transformers_models
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.terminal import say

DEFAULT = "resnet50.tv_in1k"
SUFFIX = ".safetensors"
WEIGHTS_FILES = (f"model{SUFFIX}", "pytorch_model.bin")

_HUB_NAME = re.compile(
    r"(?P<prefix>hf[-_]hub:)?(?P<repository>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>.+))?"
)

Finder = Callable[[str], Path | None]
"""Gives a model's file by its name, or None if it has no such file."""


@dataclass(frozen=True)
class Source:
    name: str
    """Never a path."""
    find_weights: Callable[[], Path | None]
    """This may download them."""
    architecture: Architecture | None = None
    """None where the name says all."""
    path: str | None = None
    """Absolute, if it is a local file or folder."""
    notes: tuple[str, ...] = ()


def find_source(backbone: str) -> Source:
    if backbone in cbr.SHAPES:
        return Source(backbone, lambda: None)
    path, on_hub = Path(os.path.abspath(os.path.expanduser(backbone))), _HUB_NAME.fullmatch(backbone)
    # A mistyped path is not to be sent to the hub.
    if on_hub and (on_hub["prefix"] or not (os.path.isdir(on_hub["owner"]) or path.suffix == SUFFIX)):
        fix = "check its name, or copy its files to a folder and name that"
        return _from_config(backbone, partial(_download, on_hub["repository"], fix, on_hub["revision"]))
    if path.suffix == SUFFIX or (path.is_file() and not timm.is_model(backbone)):
        if path.suffix != SUFFIX or not path.is_file() or not timm.is_model(path.stem):
            raise UserError(
                f"{backbone} should be a file of weights named after its timm model, such as "
                f"{DEFAULT}{SUFFIX}: give any other as --backbone NAME --weights FILE."
            )
        return Source(path.stem, lambda: path, path=str(path))
    if "/" in backbone or (path.is_dir() and not timm.is_model(backbone)):
        if not path.is_dir():
            raise UserError(f"There is no folder {path}: check its name, or put hf-hub: before a hub's name.")
        return _from_config(backbone, lambda name: path / name if (path / name).is_file() else None, path)
    timm_models.check_name(backbone)
    return Source(backbone, partial(_published_weights, backbone))


def _from_config(backbone: str, find: Finder, folder: Path | None = None) -> Source:
    """A model laid out as on the hub, for timm or for transformers."""
    config, notes = _read_json(find("config.json")), []
    if "architecture" in config:
        architecture = timm_models.read_config(config)
    elif "model_type" in config:
        preprocessor = _read_json(find("preprocessor_config.json"))
        if "image_mean" not in preprocessor and preprocessor.get("do_normalize", True):
            notes.append("normalised as ImageNet, since no preprocessor_config.json says how")
        imagenet = {"image_mean": list(IMAGENET_DEFAULT_MEAN), "image_std": list(IMAGENET_DEFAULT_STD)}
        architecture = transformers_models.read_config(config, imagenet | preprocessor)
    else:
        raise UserError(f"{backbone} has no config.json of timm or transformers: choose another --backbone.")

    def find_weights() -> Path:
        if file := next(filter(None, map(find, WEIGHTS_FILES)), None):
            return file
        raise UserError(f"{backbone} has no {' or '.join(WEIGHTS_FILES)}: name its weights with --weights.")

    name, path = (architecture.name, str(folder)) if folder else (backbone, None)
    return Source(name, find_weights, architecture, path, tuple(notes))


def _read_json(file: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({in_a_line(error)}): copy it again.") from None


def _published_weights(name: str) -> Path:
    published = timm.get_pretrained_cfg(name)
    fix = f"fetch it elsewhere, save it as {name}{SUFFIX}, and give that file as --backbone"
    if (
        published
        and published.hf_hub_id
        and (file := _download(published.hf_hub_id, fix, None, WEIGHTS_FILES[0]))
    ):
        return file
    raise UserError(f"timm publishes no weights for {name}: add --no-pretrained to start from random ones.")


def _download(repository: str, fix: str, revision: str | None, file: str) -> Path | None:
    """The hub is asked only about files that its local cache knows nothing of."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        if cached := hub.try_to_load_from_cache(repository, file, revision=revision):
            return Path(cached) if isinstance(cached, str) else None  # It also remembers what is not there.
        say(f"downloading {file} of {repository} from huggingface.co")
        hub.constants.HF_HUB_DISABLE_TELEMETRY = True
        hub.logging.set_verbosity_error()
        # With no network this fails at once, where the download would go on trying for half a minute.
        with suppress(RemoteEntryNotFoundError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file, revision=revision))
        return Path(hub.hf_hub_download(repository, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:
        address = f"huggingface.co/{repository}/resolve/{revision or 'main'}/{file}"
        raise UserError(f"{address} could not be downloaded ({type(error).__name__}): {fix}.") from error
