"""Where training finds its pixels: resident on the device, or in the tars."""

import os
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from embryo_dist.config.training import Switch
from embryo_dist.distributed.world import World
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Indices
from embryo_dist.terminal import track

ROOM = 0.15
"""The fraction of a device's memory that resident samples may take."""
CPU_ROOM = 2**31
"""Bytes. A job may be allowed far less than its node has, and the page cache serves a CPU nearly as well."""
ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Streamed:
    shards: Shards
    device: torch.device

    def read(self, rows: Indices) -> Tensor:
        """Pixels on the host, ready to be copied to the device without waiting."""
        pixels = torch.empty(
            len(rows), *self.shards.shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        self.shards.read(rows, pixels.numpy())
        return pixels


@dataclass(frozen=True, eq=False)
class Resident:
    rows: Indices
    pixels: Tensor

    def read(self, rows: Indices) -> Tensor:
        return self.pixels[send(torch.from_numpy(self.rows.searchsorted(rows)), self.pixels.device)]


Source = Streamed | Resident

_loaded: dict[tuple[str, bytes, torch.device], Resident] = {}
"""The latest resident samples, which a sweep's next trial in this process finds waiting."""


def open_pixels(shards: Shards, rows: Indices, stream: Switch, world: World) -> Source:
    rows, streamed = np.unique(rows), Streamed(shards, world.device)
    if stream == "always" or (stream == "auto" and len(rows) * np.prod(shards.shape) > _room(world.device)):
        return streamed
    key = shards.fingerprint, rows.tobytes(), world.device
    if key not in _loaded:
        _loaded.clear()
        pixels = torch.empty(len(rows), *shards.shape, dtype=torch.uint8, device=world.device)
        starts = range(0, len(rows), ROWS_AT_ONCE)
        for start in track(starts, "loading", len(starts)):
            part = slice(start, start + ROWS_AT_ONCE)
            pixels[part].copy_(streamed.read(rows[part]), non_blocking=True)
        _loaded[key] = Resident(rows, pixels)
    return _loaded[key]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for the work queued there."""
    return tensor if tensor.device.type == device.type else tensor.pin_memory().to(device, non_blocking=True)


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        return ROOM * torch.cuda.get_device_properties(device).total_memory
    return float(
        min(ROOM * psutil.virtual_memory().total, CPU_ROOM) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )
