"""What every kind of target does. Training, reports, `predict` and `export` know only this."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import Tensor

from embryo_dist.config.schema import record
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Floats, Indices
from embryo_dist.stats.fitting import Loss
from embryo_dist.targets.columns import UNKNOWN, read_column

if TYPE_CHECKING:
    from embryo_dist.targets.scores import Scores

FEWEST_OF_A_CLASS = 10
FREEDOM = 20.0
"""scikit-learn's C times the number of features, so that wide and narrow encoders are held alike."""


@dataclass(frozen=True)
class Basis:
    """What a metric's interval rests on."""

    patients: int
    undefined: str
    """What it means if the metric has no value."""
    trials: float | None = None
    """For a metric within `bounds`, the most independent trials that it could be of. None for any other."""
    bounds: tuple[float, float] = (0, 1)


@dataclass(frozen=True, eq=False)
class Levels:
    """A target as the methods that train the encoder see it: a few levels, and how alike each two are."""

    indices: Indices
    """For each sample. One with no label has the index after the last level's."""
    affinity: Floats
    """[levels, levels], 1 on the diagonal."""

    @classmethod
    def of(cls, levels: Floats, affinity: Floats) -> Self:
        return cls(np.nan_to_num(levels, nan=len(affinity)).astype(np.int64), affinity)

    @property
    def counts(self) -> Indices:
        return np.bincount(self.indices, minlength=len(self.affinity) + 1)[:-1]


@record
class Target:
    """Subclass this as `TARGET` in a file of this package, whose name is its `kind`. Models store the fields.

    A rule in choosing.py says which columns are of the kind.
    A label is a class's index or a number. The readout gives `width` logits, which `activate` makes outputs.
    """

    kind: str
    name: str
    """Its column, or else its part of the `gardner` column."""
    gardner: str | None = None
    classes: tuple[str, ...] = ()
    """The wanted class is the last."""
    calibrated: bool = False
    """Whether the readout's scale, and the rule of `predict`, were fitted on held-out samples."""

    titles: ClassVar[dict[str, str]]
    """Its metrics. Early stopping and sweeps go by the first."""
    output: ClassVar[str] = "probabilities"
    """What `activate` gives."""
    usual_scale: ClassVar[float] = 1
    """What calibration tends to multiply a readout of the images by."""

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def metric(self) -> str:
        return next(iter(self.titles))

    @property
    def headline(self) -> dict[str, str]:
        """The `titles` that a report leads with."""
        return self.titles

    @property
    def positive(self) -> str | None:
        """The class whose probability is the score, if it is one."""
        return None

    @property
    def meaning(self) -> str:
        """What the score is."""
        raise NotImplementedError

    @property
    def rule(self) -> dict[str, Any]:
        """How `predict` works, for the readers of an exported model."""
        return {}

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.classes)})"

    def read(self, shards: Shards) -> tuple[pd.Series, tuple[str, ...]]:
        """Its column, as the other methods expect to find it in their `samples`, and how that was read."""
        cells = read_column(shards.samples, self.name, self.gardner)
        return cells.mask(cells.isin(UNKNOWN - set(self.classes)), ""), ()

    def tally(self, cells: pd.Series) -> dict[str, int]:
        """How many of the cells there are of each kind that it reads."""
        return {name: int((cells == name).sum()) for name in self.classes}

    def levels(self, samples: pd.DataFrame) -> Levels:
        raise NotImplementedError

    def labels(self, samples: pd.DataFrame) -> Floats:
        """NaN where a sample has none. A cell that it cannot read is refused."""
        raise NotImplementedError

    def fit(self, inputs: Floats, samples: pd.DataFrame) -> tuple[Floats, Floats]:
        """The readout's weight [width, inputs] and bias, from standardised inputs."""
        raise NotImplementedError

    def with_training_rule(self, samples: pd.DataFrame) -> Self:
        """The target with the rule of `predict` that suits a readout of these samples, until calibration."""
        return self

    def unit(self, samples: pd.DataFrame) -> float:
        """A usual difference between two logits."""
        return 1.0

    def too_few(self, samples: pd.DataFrame) -> str | None:
        """Why these samples cannot choose an epoch or a calibration, if so."""
        raise NotImplementedError

    def calibration_loss(self, samples: pd.DataFrame) -> Loss:
        """A loss of these samples' logits."""
        raise NotImplementedError

    def with_rule(self, scores: "Scores", sensitivity: float | None) -> Self:
        """The target with the rule of `predict` fitted to calibrated, held-out scores."""
        raise NotImplementedError

    def with_mean_rule(self, members: Sequence[Self]) -> Self:
        """The target of an ensemble."""
        raise NotImplementedError

    def activate(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def score(self, outputs: Floats) -> Floats:
        """Rises with what is wanted."""
        raise NotImplementedError

    def observed(self, labels: Floats) -> Floats:
        """What the score is an estimate of."""
        raise NotImplementedError

    def predict(self, outputs: Floats) -> Floats:
        """As labels."""
        raise NotImplementedError

    def direction(self, predictions: Floats) -> Floats:
        """For Grad-CAM, the weights [samples, width] of the logits that speak for each prediction."""
        raise NotImplementedError

    def columns(self, outputs: Floats, predictions: Floats) -> dict[str, Any]:
        """`score`, `prediction`, and whatever else `read_columns` needs."""
        raise NotImplementedError

    def read_columns(self, table: pd.DataFrame) -> tuple[Floats, Floats]:
        """The outputs and predictions that gave these `columns`."""
        raise NotImplementedError

    def metrics(self, scores: "Scores", weights: Floats) -> dict[str, Floats]:
        """Each of `titles`, for each row of `weights` [draws, samples]. NaN where it is undefined."""
        raise NotImplementedError

    def bases(self, scores: "Scores") -> dict[str, Basis]:
        raise NotImplementedError

    def baseline(self, labels: Floats) -> tuple[Floats, float]:
        """The output and the prediction of a model that knows only how common each label is."""
        raise NotImplementedError


def read_target(values: Target | Mapping[str, Any]) -> Target:
    if isinstance(values, Target):
        return values
    target: Target = pkgutil.resolve_name(f"{__package__}.{values['kind']}:TARGET")(**values)
    return target
