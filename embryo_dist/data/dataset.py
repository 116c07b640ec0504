"""Shards as a PyTorch dataset, for a training loop of the user's own."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from embryo_dist.config.schema import nearest
from embryo_dist.data.task import choose_task
from embryo_dist.errors import UserError
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.reading import open_shards


class ShardDataset(Dataset[tuple[Tensor, int]]):
    """The labelled samples of one split (or of `all`), as (image, label).

    An image is float32 [channels, size, size] in 0..1, as an encoder takes it, and then passes through
    `transform`. A label is an index into `classes`. `task`, `hpi` and `positive` are as in `train`.
    """

    def __init__(
        self,
        shards: str | Path,
        split: str = "train",
        task: str | None = None,
        *,
        hpi: float | None = None,
        positive: str | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if split not in (*SPLITS, "all"):
            raise UserError(f"There is no split {split}: {nearest(split, [*SPLITS, 'all'])}")
        location = shards if "://" in str(shards) else Path(shards).expanduser().absolute()
        chosen = choose_task(open_shards(location), task, hpi, positive)
        self._shards, self._rows = chosen.shards, chosen.rows(split)
        self.transform = transform
        self.classes = chosen.target.classes
        """The positive class is the last."""
        self.labels = chosen.labels(self._rows)
        self.samples = chosen.shards.samples.iloc[self._rows].reset_index(drop=True)
        """Each item's row of samples.csv: its embryo, patient and other columns."""

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        [pixels] = self._shards.read(self._rows[[index]])
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        return self.transform(image) if self.transform else image, self.labels[index].item()
