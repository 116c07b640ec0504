"""From a run's options to its starting encoder: planned once, then built on every rank."""

import os
from dataclasses import dataclass
from pathlib import Path

from embryo_dist.config.training import Recipe
from embryo_dist.errors import UserError
from embryo_dist.models import pretrained
from embryo_dist.models.dry_run import dry_run
from embryo_dist.models.encoder import Architecture, Encoder
from embryo_dist.models.saved import load_card, load_model
from embryo_dist.runs import find_model


@dataclass(frozen=True, eq=False)
class Backbone:
    name: str
    """For the model's card, so never a path."""
    architecture: Architecture | None
    """For the card too."""
    option: str
    """`--backbone` as the run's config.yaml keeps it: with the default filled in, and any path absolute."""
    channels: int
    size: int
    unused: frozenset[str]
    """The encoder's parameters on which its features do not depend."""
    weights: Path | None = None
    init: Path | None = None
    """The model file whose encoder it starts from."""

    @property
    def pretrained(self) -> bool:
        return bool(self.weights or self.init)

    def __str__(self) -> str:
        start = "--init" if self.init else "pretrained weights" if self.weights else "random weights"
        return f"{self.name} from {start}"

    def build(self) -> Encoder:
        if self.init:
            return load_model(self.init).encoder
        return Encoder(self.name, self.channels, self.size, self.architecture, self.weights)


def plan_backbone(recipe: Recipe, shape: tuple[int, int, int]) -> Backbone:
    """Check that the recipe's encoder runs on samples of `shape`, and fetch its weights."""
    size, _, channels = shape
    if recipe.init:
        return _from_model(recipe.init, recipe, channels, size)
    given = recipe.backbone or pretrained.DEFAULT
    name, _ = pretrained.find_weights(given, pretrained=False)
    unused = dry_run(name, channels, size, recipe.unfreeze)  # Before any download.
    _, weights = pretrained.find_weights(given, recipe.pretrained)
    option = os.path.abspath(given) if os.path.isfile(given) else name
    return Backbone(name, None, option, channels, size, unused, weights)


def _from_model(init: Path, recipe: Recipe, channels: int, size: int) -> Backbone:
    file = find_model(init).file
    card = load_card(file)
    if recipe.backbone not in (None, card.backbone):
        raise UserError(f"{init} has a {card.backbone} encoder: leave out --backbone when using --init.")
    if (card.preprocessing.size, card.preprocessing.channels) != (size, channels):
        raise UserError(
            f"{init} takes {card.preprocessing.channels} channels of {card.preprocessing.size} "
            f"px, not {channels} of {size}: build these shards with the same --size and --planes."
        )
    unused = dry_run(card.backbone, channels, size, recipe.unfreeze)
    return Backbone(card.backbone, card.architecture, card.backbone, channels, size, unused, init=file)
