"""From a run's options to its starting encoder: planned once, then built on every rank."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from embryo_dist.config.training import Recipe
from embryo_dist.errors import UserError
from embryo_dist.models.dry_run import dry_run
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.networks.sources import DEFAULT, find_source
from embryo_dist.models.saved import BARE_ENCODER, FORMAT, load_card, load_model
from embryo_dist.runs import find_model


@dataclass(frozen=True)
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
    notes: tuple[str, ...] = ()
    """What was assumed, or left out of the weights."""
    unrecorded: bool = False
    """Whether its weights may have seen patients, of whom there is no record."""

    @property
    def pretrained(self) -> bool:
        return bool(self.weights or self.init)

    def __str__(self) -> str:
        start = "a trained model" if self.init else "pretrained weights" if self.weights else "random weights"
        return f"{self.name} from {start}" + (f" ({'; '.join(self.notes)})" if self.notes else "")

    def build(self) -> Encoder:
        if self.init:
            return load_model(self.init).encoder
        return Encoder(self.name, self.channels, self.size, self.architecture, self.weights)


def plan_backbone(recipe: Recipe, shape: tuple[int, int, int]) -> Backbone:
    """Check that the recipe's encoder runs on samples of `shape`, and fetch its weights."""
    size, _, channels = shape
    if recipe.init:
        return _from_model(recipe.init, recipe, channels, size)
    if recipe.weights and not recipe.pretrained:
        raise UserError("--weights and --no-pretrained ask for different weights: leave out one of them.")
    if recipe.weights and not recipe.weights.is_file():
        raise UserError(f"There is no file {recipe.weights}: give --weights the file of a state dict.")
    if recipe.weights and FORMAT.is_of(recipe.weights):
        raise UserError(
            f"{recipe.weights} is a model of embryo-dist: give it as --init, which checks whom it saw."
        )
    source = find_source(recipe.backbone or DEFAULT)
    name, architecture, notes = source.name, source.architecture, source.notes
    unused = dry_run(name, channels, size, recipe.unfreeze, architecture)  # Before any weights are fetched.
    weights = recipe.weights or (source.find_weights() if recipe.pretrained else None)
    if weights and (recipe.weights or source.path or architecture):  # timm's own are known to fit.
        left_out = _try_weights(name, channels, size, architecture, weights, weights.stat().st_mtime_ns)
        notes += (f"leaving out {', '.join(left_out)}",) if left_out else ()
    unrecorded = bool(recipe.weights or (weights and BARE_ENCODER.is_of(weights)))
    option = source.path or name
    return Backbone(name, architecture, option, channels, size, unused, weights, None, notes, unrecorded)


@cache  # A sweep plans many runs.
def _try_weights(
    name: str, channels: int, size: int, architecture: Architecture | None, weights: Path, _modified: int
) -> list[str]:
    return Encoder(name, channels, size, architecture, weights).left_out


def _from_model(init: Path, recipe: Recipe, channels: int, size: int) -> Backbone:
    file = find_model(init).file
    card = load_card(file)
    if (
        recipe.backbone
        and recipe.backbone != card.backbone
        and find_source(recipe.backbone).name != card.backbone
    ):
        raise UserError(f"{init} has a {card.backbone} encoder: leave out --backbone when using --init.")
    if (card.preprocessing.size, card.preprocessing.channels) != (size, channels):
        raise UserError(
            f"{init} takes {card.preprocessing.channels} channels of {card.preprocessing.size} "
            f"px, not {channels} of {size}: build these shards with the same --size and --planes."
        )
    unused = dry_run(card.backbone, channels, size, recipe.unfreeze, card.architecture)
    notes = ("in place of --weights",) if recipe.weights else ()  # A study gives its options to every run.
    return Backbone(
        card.backbone, card.architecture, card.backbone, channels, size, unused, None, file, notes
    )
