"""Safetensors files that say what they hold, and in which version of its format."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from embryo_dist.errors import UserError
from embryo_dist.files import atomic


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file. It is written at `version`, and read at any version up to that."""

    noun: str
    version: int
    marker: str
    """A key that only this kind of file has in its metadata."""
    maker: str
    """The command that writes such files."""
    version_key: str = "format"

    def serialize(self, tensors: Mapping[str, Tensor], **metadata: str) -> bytes:
        # Copies, as safetensors refuses tensors that share memory, such as tied weights.
        copies = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        return safetensors.torch.save(copies, {self.version_key: str(self.version), **metadata})

    def save(self, path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
        with atomic(path) as scratch:
            scratch.write_bytes(self.serialize(tensors, **metadata))

    def metadata(self, path: Path) -> dict[str, str]:
        """Reads the header alone, and refuses a file that is damaged, of another kind or too new."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata: dict[str, str] = file.metadata() or {}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged, or is not a {self.noun} ({error}): copy it again.") from None
        if not {self.marker, self.version_key} <= metadata.keys():
            raise UserError(f"{path} is not a {self.noun} that embryo-dist made: name one from {self.maker}.")
        if (version := metadata[self.version_key]) not in map(str, range(1, self.version + 1)):
            raise UserError(f"{path} is a {self.noun} of format {version}: upgrade embryo-dist to open it.")
        return metadata

    def is_of(self, path: Path) -> bool:
        with suppress(UserError):
            return bool(self.metadata(path))
        return False

    def load(self, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and the metadata. The tensors are copies, so the file may be deleted or replaced."""
        metadata = self.metadata(path)
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}, metadata
