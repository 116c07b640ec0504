"""Options of `shards build` and `shards verify`."""

import dataclasses
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, Location, flag, record
from embryo_dist.errors import UserError
from embryo_dist.threads import cores

MAX_TIMES = 2000
MOST_WORKERS = 32

# One value in a file stands for a list of one.
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,))
FloatTuple = Annotated[tuple[float, ...], _LISTED]
Words = Annotated[tuple[str, ...], _LISTED]


@record
class Grouping:
    """How the grades in one column become classes."""

    column: str
    values: dict[str, Words]
    """Each class's grades, in which `*`, `?` and `[AB]` work as in a shell. The first match wins."""


@record
class SourceOptions:
    """Where frames are, and what is known about them."""

    images: AbsolutePath
    """A folder, or one file, of images, TIFF stacks, videos, EmbryoScope databases, tars or slides."""
    pattern: str | None = None
    """What the end of each image's path says, with the fields {embryo}, {patient}, {slide}, {well},
    {focal}, {hpi}, {run}, {label} and {*}. Default: a file's name is its embryo."""
    labels: AbsolutePath | None = None
    """A CSV or Excel table of `embryo`, `patient`, optionally `cycle` and `split`, and any labels."""
    sheet: str | None = None
    """Which sheet of an Excel label table to read, if several could be meant."""
    columns: dict[str, str] = dataclasses.field(default_factory=dict)
    """The heading in the label table of each column that goes by another name there."""
    keep: Words = ()
    """The label columns to read. Default: all."""
    times: AbsolutePath | None = None
    """A table of `run` and `hpi`, or of `start`, for each `embryo` or `slide`. With {embryo} in the
    path, a table for each embryo."""
    start: float | None = None
    """The hpi of the first frame, where frames are evenly spaced."""
    interval: PositiveFloat | None = None
    """The minutes between evenly spaced frames."""
    page_planes: FloatTuple = ()
    """The focal planes that the pages of a TIFF stack go through, in order."""
    channel: PositiveInt | None = None
    """Which channel to read of a TIFF that has several, from 1."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of a 16-bit file the camera fills. Default: the least of 8, 12 and 16 that holds
    each focal stack, if that is the same for all."""
    detector: AbsolutePath | None = None
    """A trained detector, to find embryos in place of the built-in locator."""
    centres: AbsolutePath | None = None
    """A table of corrected crop centres: `embryo`, `x`, `y` and optionally `hpi`."""
    keep_empty: bool = False
    """Keep the wells in which no embryo is found."""
    workers: PositiveInt | None = None
    """How many threads decode and crop. Default: one a core, up to 32."""

    def __post_init__(self) -> None:
        if self.start is not None and not self.interval:
            raise UserError("--start needs --interval, the minutes between frames.")
        if self.interval and self.start is None and not self.times:
            raise UserError("--interval needs --start, the hpi of the first frame, or --times with each one.")

    def threads(self) -> int:
        return self.workers or min(cores(), MOST_WORKERS)


@record
class BuildConfig(SourceOptions):
    out: AbsolutePath
    """The folder for the shards."""
    hpi: FloatTuple = ()
    """The times to take, in hours after insemination. Default: 90 and 115, if the frames have times."""
    every: PositiveFloat | None = None
    """Read `--hpi FIRST LAST` as a range, with a frame every so many hours."""
    tolerance: PositiveFloat | None = None
    """How many hours a frame may lie from a wanted time. Default: 1."""
    planes: FloatTuple = ()
    """The focal planes to stack. Default: the central plane and its two neighbours."""
    crop: Literal["detect", "none"] | None = None
    """Cut a window around the embryo, or resize whole images and keep their colour. Default: detect."""
    size: Annotated[int, Field(ge=8, le=2048)] | None = None
    """The side of a stored image, in pixels. Default: 224."""
    crop_size: Annotated[int, Field(ge=8)] | None = None
    """The side of the window, in frame pixels. Default: 280 at 90 hpi and 300 at 115, of a 500 px frame,
    or a side that holds the embryos found, if they are much larger or smaller."""
    classes: dict[str, Grouping] = dataclasses.field(default_factory=dict)
    """Label columns to make by grouping another column's grades."""
    group_by: Literal["patient", "embryo"] = "patient"
    """What must stay within one split."""
    test_where: str | None = None
    """Make the test split of the embryos with this value, as in clinic=B."""
    test_after: str | None = None
    """Make the test split of the embryos after this day, as in 2023-06-30 or transferred=2023-06-30.
    The column is `date` unless named."""
    seed: NonNegativeInt = 0
    """Decides the split."""
    extend: Location | None = None
    """Earlier shards, whose samples, preprocessing and splits the new shards keep."""
    tile: Annotated[int, Field(ge=8, le=4096)] | None = None
    """Cut large images and slides into tiles of this side, in full-resolution pixels."""
    min_tissue: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of a tile that must be tissue."""
    max_tiles: PositiveInt | None = None
    """The most tiles to take from a slide, evenly spread. Default: all."""
    masks: str | None = None
    """Each slide's mask, from --images, as in masks/{embryo}_mask.tiff. It gives the label `mask`."""
    mask_classes: dict[str, tuple[int, ...] | dict[str, tuple[int, ...]]] = dataclasses.field(
        default_factory=dict
    )
    """Each class's mask values, mildest class first; or its values for each value of `mask_by`."""
    mask_by: str | None = None
    """The label column on which the meaning of mask values depends."""
    mask_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """A tile gets the most severe class in it, if that covers this share of what is marked; else no label."""
    synthetic: bool = False
    """Record that the images are simulated, so that reports say so."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.every and (len(self.hpi) != 2 or self.hpi[0] >= self.hpi[1]):
            raise UserError("--every needs the first and last hour, as in --hpi 24 116 --every 2.")
        if self.every and (self.hpi[1] - self.hpi[0]) / self.every > MAX_TIMES:
            raise UserError(f"That range has more than the limit of {MAX_TIMES} times: raise --every.")
        if self.test_where and self.test_after:
            raise UserError("Give --test-where or --test-after, not both.")
        if self.test_where and "=" not in self.test_where:
            raise UserError("--test-where takes a column and a value, as in --test-where clinic=B.")
        if self.tile and self.crop == "detect":
            raise UserError("Tiles are not cropped around an embryo: leave out --crop or --tile.")
        for name in ("crop_size", "detector", "centres"):
            if getattr(self, name) and (self.tile or self.crop == "none"):
                raise UserError(
                    f"{flag(name)} is for --crop detect: leave it out for whole images and tiles."
                )
        if (self.masks or self.mask_classes) and not (self.masks and self.mask_classes and self.tile):
            raise UserError("Masks need --masks, --tile and mask_classes together: see shards/panda.yaml.")
        if self.extend == str(self.out):
            raise UserError("--extend leaves the old shards as they are: choose a new --out.")

    def hours(self) -> tuple[float, ...]:
        """The times asked for, rising."""
        if not self.every:
            return tuple(sorted(set(self.hpi)))
        first, last = self.hpi
        steps = int((last - first) / self.every + 1e-9)
        return tuple(round(first + step * self.every, 4) for step in range(steps + 1))


@record
class VerifyConfig:
    shards: Annotated[Location, POSITIONAL]
    """The folder or URL of the shards."""
