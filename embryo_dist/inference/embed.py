"""`embed`: an encoder's features of every sample of some shards."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import timm

from embryo_dist.config.embed import EmbedConfig
from embryo_dist.config.schema import to_yaml
from embryo_dist.config.training import Recipe
from embryo_dist.distributed.launch import Metrics, count_devices, launch
from embryo_dist.distributed.world import World
from embryo_dist.errors import UserError
from embryo_dist.files import atomic, write_text
from embryo_dist.models.backbone import Backbone, plan_backbone
from embryo_dist.models.feature_cache import cached_chunks
from embryo_dist.models.saved import FORMAT, load_card
from embryo_dist.outputs import EMBEDDING, check_output, claimed
from embryo_dist.runs import FOLDS_FILE, Run, find_model
from embryo_dist.shards.channels import converted
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say

_STORAGE_COLUMNS = ["digest", "phash", "shard", "offset", "crc32"]


@dataclass(frozen=True)
class _Plan:
    config: EmbedConfig
    backbone: Backbone
    shards: Shards
    """In the channels of the encoder's training."""
    record: str
    """The text of config.yaml."""


def embed(config: EmbedConfig) -> Path:
    """Write features.npy and samples.csv, row for row. Returns the first."""
    plan, devices = _plan(config), count_devices(config.devices)
    views = "the mean of 8 views" if config.symmetric else "one view"
    say(f"embedding {counted(len(plan.shards.samples), 'sample')} with {plan.backbone}: {views} of each")
    list(launch(_embed, plan, devices))
    say(f"wrote {config.out / 'features.npy'}, whose rows are those of samples.csv beside it")
    return config.out / "features.npy"


def _plan(config: EmbedConfig) -> _Plan:
    shards, path = open_shards(config.data), Path(config.model)
    record = f"# Features of the shards {shards.fingerprint}\n{to_yaml(replace(config, devices=None))}"
    check_output(EMBEDDING, config.out, [config.data], record)
    if _is_trained_model(path):
        if config.weights:
            raise UserError(f"{path} has its own weights: leave out --weights, or name a backbone.")
        recipe, shards = Recipe(init=path), converted(shards, load_card(find_model(path).file).preprocessing)
    else:
        recipe = Recipe(backbone=config.model, weights=config.weights)
    try:
        backbone = plan_backbone(recipe, shards.shape)
    except UserError as error:
        raise UserError(str(error).replace("--backbone", "MODEL")) from None
    if not backbone.pretrained:
        raise UserError(f"{backbone.name} has no published weights: name a run of it, or give --weights.")
    return _Plan(config, backbone, shards, record)


def _is_trained_model(path: Path) -> bool:
    """Whether `path` is a run or its model, and not a backbone's name, folder or file."""
    if path.is_dir():
        return not (path / "config.json").exists() and (
            Run(path).model_file.exists()
            or Run(path).fingerprint_file.exists()
            or (path / FOLDS_FILE).exists()
        )
    if path.is_file() and timm.is_model(path.stem):
        return FORMAT.is_of(path)
    return path.is_file() and path.suffix == ".safetensors"


def _embed(plan: _Plan, world: World) -> Iterator[Metrics]:
    config, shards = plan.config, plan.shards
    encoder, total = plan.backbone.build().to(world.device), len(shards.samples)
    with ExitStack() as held:
        if world.is_main:
            held.enter_context(claimed(EMBEDDING, config.out, record=plan.record))
            write_text(config.out / "config.yaml", plan.record)
            _write_samples(shards, config.out / "samples.csv")
            file = held.enter_context(held.enter_context(atomic(config.out / "features.npy")).open("wb"))
            header = {"descr": "<f4", "fortran_order": False, "shape": (total, encoder.width)}
            np.lib.format.write_array_header_1_0(file, header)
        for found in cached_chunks(encoder, shards, np.arange(total), world, symmetric=config.symmetric):
            if world.is_main:
                file.write(found.numpy().astype("<f4").tobytes())
    yield from ()


def _write_samples(shards: Shards, file: Path) -> None:
    """One that is there is of these shards, as config.yaml shows, and the user may have added columns."""
    if not (file.exists() and file.stat().st_size):
        write_table(shards.samples.drop(columns=_STORAGE_COLUMNS, errors="ignore"), file)
