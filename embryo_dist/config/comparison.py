"""Options of `compare`."""

from typing import Annotated, Literal

from pydantic import Field

from embryo_dist.config.schema import POSITIONAL, AbsolutePath, Location, record
from embryo_dist.errors import UserError


@record
class CompareConfig:
    runs: Annotated[tuple[AbsolutePath, ...], POSITIONAL]
    """Two finished runs, or model files, of one task: A, then B."""
    out: AbsolutePath
    """The folder for the tables and the page."""
    data: Location | None = None
    """The shards to compare on. Default: those that A trained on."""
    splits: tuple[Literal["train", "val", "test"], ...] = ("val",)
    """Where the images come from. Patients whom either model trained on are always left out."""
    samples: Annotated[int, Field(ge=2)] = 1000
    """The most images to use. They are drawn evenly from the patients."""
    texture_window: Annotated[int, Field(ge=3, le=99)] = 49
    """The side of the window that denoising searches, in pixels. Its time grows with the square."""
    unrelated_ids: bool = False
    """Declare that patient ids in these shards match those that a model has seen only by coincidence."""

    def __post_init__(self) -> None:
        if len(self.runs) != 2:
            raise UserError(f"compare takes two runs, not {len(self.runs)}: compare RUN_A RUN_B --out DIR.")
        if self.texture_window % 2 == 0:
            raise UserError(f"--texture-window must be odd: try {self.texture_window + 1}.")
