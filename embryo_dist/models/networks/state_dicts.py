"""Read someone else's weights without running code, and refuse them unless they fill the whole network."""

import argparse
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from embryo_dist.errors import UserError
from embryo_dist.terminal import counted

_HEAD = re.compile(r"head|^fc\d*$|classif|linear|^proj|predict|decoder|pooler|aux|logit|mask_token", re.I)
"""The top-level names of what serves a network's training task, and not its features."""


def misfit(file: Path, backbone: str, how: str) -> UserError:
    return UserError(f"The weights in {file} do not fit {backbone} ({how}): name the backbone they are from.")


def read_state_dict(file: Path, expected: Collection[str]) -> tuple[dict[str, Tensor], set[str]]:
    """The tensors of the network that has the `expected` keys, and the names of what lies beside it.

    Wrappers such as `state_dict`, `module.` and `encoder.` are all prefixes of the flattened keys.
    """
    tensors = dict(_flattened(_read(file)))
    if not tensors:
        raise UserError(f"{file} holds no tensors: save the network's `state_dict()`.")
    prefixes = _best_prefixes(tensors, expected)
    if len(prefixes) > 1:
        raise UserError(
            f"{file} holds several networks, under {' and '.join(prefixes[:3])}: "
            "save the one that you want in a file of its own."
        )
    [prefix] = prefixes
    inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    if broken := [key for key, value in inside.items() if value.isnan().any()]:
        raise UserError(f"{file} has NaN in {broken[0]}: use a checkpoint from before training diverged.")
    outside = [key for key in tensors if not key.startswith(prefix)]
    return inside, {_top(key.removeprefix(_shared_prefix([key, prefix]))) for key in outside}


def check_fit(file: Path, backbone: str, missing: Collection[str], unexpected: Collection[str]) -> set[str]:
    """Refuse weights that leave a part of the network random, or are another's. Returns the spare heads."""
    if missing:
        raise misfit(file, backbone, f"they lack {counted(len(missing), 'tensor')}, such as {min(missing)}")
    if foreign := [key for key in unexpected if not _HEAD.search(_top(key))]:
        how = f"it has no place for {counted(len(foreign), 'tensor')}, such as {min(foreign)}"
        raise misfit(file, backbone, how)
    return set(map(_top, unexpected))


def _read(file: Path) -> object:
    try:
        if file.suffix == ".safetensors":
            return {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
        # Training scripts often save their options, which are plain values, beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
            return torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # A damaged pickle raises errors of many kinds.
        raise UserError(
            f"{file} is damaged, or holds more than tensors and would run code to be read "
            f"({type(error).__name__}): ask for a file of the network's `state_dict()` alone."
        ) from None


def _flattened(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value.detach()
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, (*path, str(key)))


def _best_prefixes(keys: Collection[str], expected: Collection[str]) -> list[str]:
    """Those under which most of `expected` lie. Not all need match: libraries rename keys as they load."""
    splits = [(key[: dot.end()], key[dot.end() :]) for key in keys for dot in re.finditer(r"^|\.", key)]
    sizes = Counter(prefix for prefix, _ in splits)
    # A block has some of the names that its network has, but far fewer tensors.
    matches = Counter(
        prefix for prefix, rest in splits if rest in expected and sizes[prefix] > len(expected) / 2
    )
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())]
    return best or [_shared_prefix(list(keys))]


def _shared_prefix(keys: list[str]) -> str:
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    return "".join(f"{names[0]}." for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _top(key: str) -> str:
    return key.partition(".")[0]
