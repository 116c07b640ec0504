"""SimCLR: the contrastive loss with each sample as a class of its own, under stronger augmentation."""

from embryo_dist.data.augment import Draws, Uniforms, draw_simclr
from embryo_dist.methods.supcon import SupCon


class SimCLR(SupCon):
    supervised = False

    def draw(self, uniforms: Uniforms, colour: bool) -> Draws:
        return draw_simclr(uniforms, colour=colour)


METHOD = SimCLR
