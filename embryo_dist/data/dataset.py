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
    `transform`. A label is an index into `classes`, or a `numeric` task's number. Several tasks, or the parts
    of Gardner grades, give a tensor of labels, in which a blank is -1, or NaN if any task is a number.
    The other options are as in `train`.
    """

    def __init__(
        self,
        shards: str | Path,
        split: str = "train",
        task: str | Sequence[str] | None = None,
        *,
        hpi: float | None = None,
        positive: str | None = None,
        order: str | Sequence[str] = (),
        numeric: str | Sequence[str] = (),
        where: str | Sequence[str] = (),
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if split not in (*SPLITS, "all"):
            raise UserError(f"There is no split {split}: {nearest(split, [*SPLITS, 'all'])}")
        location = shards if "://" in str(shards) else Path(shards).expanduser().absolute()
        given: dict[str, Any] = {"task": task, "order": order, "numeric": numeric, "where": where}
        chosen = choose_task(open_shards(location), TaskOptions(hpi=hpi, positive=positive, **given))
        self._shards, self._rows = chosen.shards, chosen.rows(split)
        self.transform = transform
        self.tasks = {target.name: target.classes for target in chosen.targets}
        """Each task's classes, of which a number has none. The positive class, or the best grade, is last."""
        self.classes = chosen.targets[0].classes
        self.samples = chosen.samples(self._rows).reset_index(drop=True)
        """Each item's row of samples.csv: its embryo, patient and other columns."""
        self.notes = chosen.notes
        """Which cells could not be read, and count as blank."""

        labels = np.column_stack([target.labels(self.samples) for target in chosen.targets])
        indices = all(self.tasks.values())
        labels = np.nan_to_num(labels, nan=-1).astype(np.int64) if indices else labels.astype(np.float32)
        self.labels = labels if len(self.tasks) > 1 else labels[:, 0]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        [pixels] = self._shards.read(self._rows[[index]])
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        if self.transform:
            image = self.transform(image)
        label = self.labels[index]
        return image, int(label) if isinstance(label, np.integer) else torch.tensor(label)
