"""The options whose defaults follow the batch, so that more GPUs do not give a worse model."""

import math
from dataclasses import replace

from embryo_dist.config.training import TrainConfig
from embryo_dist.methods.method import find_method

# The settings of Payá et al.
BATCH_A_DEVICE, LR, PATIENCE = 16, 1e-5, 30

HIGHEST_LR = 1e-4
LR_FROM_RANDOM_WEIGHTS = 1e-3
STEPS_OF_PATIENCE = 200
"""Validation dips while the features and BatchNorm's statistics adapt, which takes steps, not epochs."""


def with_defaults(
    config: TrainConfig, stored: TrainConfig | None, *, ranks: int, samples: int, pretrained: bool
) -> TrainConfig:
    """Fill in what `config` leaves open, for so many training `samples`. A `stored` run keeps its values."""
    if stored:
        config = replace(
            config,
            batch_size=config.batch_size or stored.batch_size,
            lr=config.lr or stored.lr,
            patience=config.patience or stored.patience,
        )
    batch_size = min(config.batch_size or BATCH_A_DEVICE * ranks, samples)
    return replace(
        config,
        batch_size=batch_size,
        epochs=config.epochs or find_method(config.method).epochs,
        lr=config.lr or (_fine_tuning_lr(batch_size) if pretrained else LR_FROM_RANDOM_WEIGHTS),
        patience=config.patience or _patience(batch_size, samples // batch_size),
    )


def _fine_tuning_lr(batch_size: int) -> float:
    """Adam moves a weight by about the rate at each step, so an epoch of any batch then goes as far."""
    return min(round(LR * max(batch_size / BATCH_A_DEVICE, 1), 12), HIGHEST_LR)


def _patience(batch_size: int, steps_per_epoch: int) -> int:
    if batch_size <= BATCH_A_DEVICE:
        return PATIENCE
    return max(PATIENCE, math.ceil(STEPS_OF_PATIENCE / steps_per_epoch))
