"""Shards as a PyTorch dataset, for a training loop of the user's own."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from embryo_dist.config.schema import nearest
from embryo_dist.config.training import TaskOptions
from embryo_dist.data.task import choose_task
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import open_shards


class ShardDataset(Dataset[tuple[Tensor, Any]]):
    """The labelled samples of one split (or of `all`), as (image, label).

    An image is float32 [channels, size, size] in 0..1, as an encoder takes it, and then passes through
    `transform`. A label is an index into `classes`. With `numeric` it is the number, and for Gardner grades
    it has three parts, -1 for a blank. The other options are as in `train`.
    """

    def __init__(
        self,
        shards: str | Path,
        split: str = "train",
        task: str | None = None,
        *,
        hpi: float | None = None,
        positive: str | None = None,
        order: str | Sequence[str] = (),
        numeric: bool = False,
        where: str | Sequence[str] = (),
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if split not in (*SPLITS, "all"):
            raise UserError(f"There is no split {split}: {nearest(split, [*SPLITS, 'all'])}")
        location = shards if "://" in str(shards) else Path(shards).expanduser().absolute()
        given: dict[str, Any] = {"order": order, "numeric": task if numeric else (), "where": where}
        options = TaskOptions(task=task, hpi=hpi, positive=positive, **given)
        chosen = choose_task(open_shards(location), options)
        self._shards, self._rows = chosen.shards, chosen.rows(split)
        self.transform = transform
        self.classes = chosen.targets[0].classes
        """The positive class, or the best grade, is the last."""
        labels = np.column_stack([target.labels(chosen.samples(self._rows)) for target in chosen.targets])
        self.labels = labels if numeric else np.nan_to_num(labels, nan=-1).astype(np.int64)
        self.labels = self.labels[:, 0] if len(chosen.targets) == 1 else self.labels
        self.samples = chosen.shards.samples.iloc[self._rows].reset_index(drop=True)
        """Each item's row of samples.csv: its embryo, patient and other columns."""

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        [pixels] = self._shards.read(self._rows[[index]])
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        label = self.labels[index]
        return self.transform(
            image
        ) if self.transform else image, label.item() if label.ndim == 0 else torch.tensor(label)
