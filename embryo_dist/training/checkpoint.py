"""Checkpoints: one safetensors file, the same for every engine and number of ranks."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from embryo_dist.distributed.engine import Tensors
from embryo_dist.errors import UserError
from embryo_dist.files import atomic
from embryo_dist.models.tensor_files import TensorFormat
from embryo_dist.terminal import say

FORMAT = TensorFormat("checkpoint", version=1, marker="standing", maker="`train`")
KEEP = 2


@dataclass
class TrainState:
    """How far a run has come. The next batch follows from `step` alone, so there is no generator to save."""

    step: int = 0
    best_score: float | None = None
    epochs_since_best: int = 0
    done: bool = False
    lines: int = 0
    """How many lines of metrics.jsonl belong to these steps."""
    losses: list[float] = field(default_factory=list)
    """Those of the steps since the last line."""


@dataclass(frozen=True)
class Checkpoint:
    """Its tensors are contiguous, and on the host."""

    state: TrainState
    weights: Tensors
    moments: Tensors
    best: Tensors
    """The weights of the best epoch so far. Once the run is done, they are all that is kept."""


def save(checkpoint: Checkpoint, folder: Path) -> None:
    tensors = {
        f"{part}/{name}": tensor
        for part in ("weights", "moments", "best")
        for name, tensor in getattr(checkpoint, part).items()
    }
    content = FORMAT.serialize(tensors, standing=json.dumps(asdict(checkpoint.state)))
    path = folder / f"step-{checkpoint.state.step:09}-{zlib.crc32(content):08x}.safetensors"
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    # Any file as late as this one was passed over as damaged; any other left-over is half-written.
    earlier = [file for file in _files(folder) if _step(file) < _step(path)]
    for file in set(folder.iterdir()) - {path, *earlier[: KEEP - 1]}:
        if file.name.lstrip(".").startswith("step-"):
            file.unlink()


def load_newest(folder: Path) -> Checkpoint | None:
    files = _files(folder)
    for path in files:
        if path.stem.endswith(f"-{zlib.crc32(path.read_bytes()):08x}"):
            return _load(path)
        say(f"checkpoint {path.name} is damaged, and is passed over")
    if files:
        raise UserError(
            f"Every checkpoint in {folder} is damaged: restore one, or delete them to start again."
        )
    return None


def _load(path: Path) -> Checkpoint:
    parts: dict[str, Tensors] = {"weights": {}, "moments": {}, "best": {}}
    tensors, metadata = FORMAT.load(path)
    for key, tensor in tensors.items():
        part, name = key.split("/", 1)
        parts[part][name] = tensor
    return Checkpoint(TrainState(**json.loads(metadata["standing"])), **parts)


def _files(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(folder.glob("step-*-*.safetensors"), reverse=True)


def _step(path: Path) -> int:
    return int(path.name.split("-")[1])
