"""Open a folder of shards and read samples from its tars by offset."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from embryo_dist.config.schema import from_values
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import FORMAT, Manifest
from embryo_dist.tables import read_table

Pixels = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Shards:
    location: str
    manifest: Manifest
    fingerprint: str
    """Equal for equal shards, wherever they are kept."""
    samples: pd.DataFrame
    """samples.csv. `hpi` is a float (NaN for one moment), `offset` an integer, the rest text."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """One sample's height, width and channels."""
        stored = self.manifest.preprocessing
        return stored.size, stored.size, stored.channels

    def read(self, rows: NDArray[np.int64], out: Pixels | None = None) -> Pixels:
        """The pixels of these rows of `samples`, as [rows, height, width, channels]. Thread-safe."""
        out = np.empty((len(rows), *self.shape), np.uint8) if out is None else out
        for pixels, name, offset in zip(
            out, self.samples["shard"][rows], self.samples["offset"][rows], strict=True
        ):
            with Path(self.location, name).open("rb") as tar:
                if os.preadv(tar.fileno(), [pixels], offset) != pixels.nbytes:
                    raise UserError(f"Shard {name} is cut off: copy or build it again.")
        return out

    def rejected(self) -> pd.DataFrame:
        """rejected.csv: `embryo`, `reason`, `hpi`, and the labels where they are known."""
        return read_table(Path(self.location, "rejected.csv"))


def open_shards(location: str | Path) -> Shards:
    path = Path(location, "manifest.json")
    if not path.is_file():
        raise UserError(f"{location} holds no manifest.json: make shards with `embryo-dist shards build`.")
    text = path.read_bytes()
    values = json.loads(text)
    if values.get("format") != FORMAT:
        raise UserError(f"{location} has shards of format {values.get('format')}: upgrade embryo-dist.")
    samples = read_table(Path(location, "samples.csv"))
    samples = samples.assign(hpi=pd.to_numeric(samples["hpi"]), offset=pd.to_numeric(samples["offset"]))
    return Shards(str(location), from_values(Manifest, values), hashlib.sha256(text).hexdigest(), samples)
