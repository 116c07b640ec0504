"""The part of training that differs between methods."""

import pkgutil
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from embryo_dist.config.training import Recipe
from embryo_dist.data.augment import Draws, Uniforms, draw_paya
from embryo_dist.targets.target import Levels


class Method:
    """Subclass this as `METHOD` in a file of this package, and list the file's name in the config."""

    views = 1
    """How many views are made of each sample."""
    epochs = 200
    supervised = True
    """If not, it trains on every sample of the training split, and each is a class of its own."""

    def __init__(self, recipe: Recipe, targets: Sequence[Levels], device: torch.device) -> None:
        """`targets` are of the training samples, if it is supervised. It sets the `constants` to log."""
        self.constants: dict[str, float] = {}

    def draw(self, uniforms: Uniforms, colour: bool) -> Draws:
        """How each view is to be augmented."""
        return draw_paya(uniforms)

    def head(self, width: int, features: Callable[[], Tensor]) -> nn.Module:
        """The layers between the encoder and the loss. `features()` gives those of some training samples.

        An epoch whose outputs all point one way counts as collapsed, so give them two dimensions at least.
        """
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        """This rank's part of the mean loss, from all ranks' outputs and labels [views, targets].

        `mine` are this rank's rows.
        """
        raise NotImplementedError

    def lr_factor(self, progress: float) -> float:
        """The multiple of `--lr` to use, as `progress` goes from 0 to 1."""
        return 1


def find_method(name: str) -> type[Method]:
    method: type[Method] = pkgutil.resolve_name(f"{__package__}.{name}:METHOD")
    return method
