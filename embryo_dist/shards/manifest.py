"""manifest.json: what a folder of shards holds."""

from typing import Final, Literal

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import record
from embryo_dist.config.shards import Grouping

FORMAT = 2
"""Format 1 has no `classes` or `camera` in its manifest, and no `phash` in samples.csv."""

SPLITS: Final = ("train", "val", "test")

BUILD_RECORD = ".build"
"""Marks a folder that a build writes, and records that build's options and inputs."""

LEADING_COLUMNS = ("key", "embryo", "slide", "patient", "cycle", "split", "hpi")
TRAILING_COLUMNS = ("x", "y", "confidence", "frame_hpi", "digest", "phash", "shard", "offset", "crc32")
"""In samples.csv, before and after the labels."""
REJECTED_COLUMNS = ("embryo", "reason", "hpi", "detail")
"""In rejected.csv, before the labels."""
_WORKING_COLUMNS = ("clipped", "grey", "stored", "frame_label", "copy_of")
OWN_COLUMNS = (*LEADING_COLUMNS, *TRAILING_COLUMNS, "mask", "reason", "detail", *_WORKING_COLUMNS)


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
    classes: dict[str, Grouping] | None = None
    """How columns were made from grades; None where that was not recorded."""
    group_by: Literal["patient", "embryo"] = "patient"
    test_where: str | None = None
    test_after: str | None = None
    """The rule that made the test split, if it was not drawn."""
    shards: tuple[Shard, ...]
    samples_sha256: str
