"""SimCLR: the contrastive loss with each sample as a class of its own, under stronger augmentation."""

from torch import Tensor

from embryo_dist.data.augment import Draws, Uniforms, draw_simclr
from embryo_dist.methods.losses import supcon
from embryo_dist.methods.supcon import SupCon


class SimCLR(SupCon):
    supervised = False

    def draw(self, uniforms: Uniforms, colour: bool) -> Draws:
        return draw_simclr(uniforms, colour=colour)

    def loss(self, outputs: Tensor, labels: Tensor, mine: slice) -> Tensor:
        samples = len(labels) // self.views
        return supcon(outputs, labels[:, 0], mine, temperature=self.recipe.temperature, classes=samples)


METHOD = SimCLR
