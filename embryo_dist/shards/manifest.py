"""manifest.json: what a folder of shards holds."""

from typing import Literal

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import record

FORMAT = 1


@record
class Shard:
    name: str
    split: Literal["train", "val", "test"]
    count: int
    bytes: int
    sha256: str


@record
class Manifest:
    format: int = FORMAT
    synthetic: bool = False
    preprocessing: Preprocessing
    labels: dict[str, tuple[str, ...]]
    """Each label column's values, sorted."""
    shards: tuple[Shard, ...]
    samples_sha256: str
