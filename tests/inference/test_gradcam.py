import numpy as np
import pytest
import torch

from embryo_dist.inference.gradcam import grad_cam
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.layers import as_map
from embryo_dist.models.saved import Model
from tests.evaluation.simulating import card

SIZE, CUE = 64, 16


def planted(random, count):
    """Noise, in which class 1 has a bright square. Also gives where."""
    labels = np.arange(count) % 2
    pixels = random.integers(108, 148, (count, SIZE, SIZE, 3), dtype=np.uint8)
    cues = np.zeros((count, SIZE, SIZE), bool)
    for cue, (y, x) in zip(cues, CUE * random.integers(0, SIZE // CUE, (count, 2)), strict=True):
        cue[y : y + CUE, x : x + CUE] = True
    pixels[cues & (labels == 1)[:, None, None]] = 255
    return pixels, labels, cues


@pytest.mark.parametrize(("backbone", "steps"), [("cbr-tiny", 20), ("test_vit", 60)])
def test_grad_cam_finds_a_planted_cue(backbone, steps):
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    model = Model(card(backbone=backbone), Encoder(backbone, 3, SIZE))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(steps):
        pixels, labels, _ = planted(random, 8)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            model(as_images(torch.tensor(pixels))), torch.tensor(labels)
        ).backward()
        optimizer.step()
    pixels, labels, cues = (each[1::2] for each in planted(random, 40))
    maps = grad_cam(model.requires_grad_(False), pixels, labels)
    # The cue covers a sixteenth of the image.
    assert np.mean([cue.flat[heat.argmax()] for cue, heat in zip(cues, maps, strict=True)]) >= 0.9
    assert maps[cues].mean() > 3 * maps[~cues].mean()


def test_an_encoder_that_ends_in_one_place_is_read_earlier():
    torch.manual_seed(0)
    pixels, labels, _ = planted(np.random.default_rng(0), 2)
    maps = grad_cam(Model(card(), Encoder("cbr-tiny", 3, 16)), pixels[:, :16, :16], labels)
    assert (maps.max((1, 2)) == 1).all()


@pytest.mark.parametrize(("backbone", "prefix"), [("test_vit", 1), ("xcit_nano_12_p16_224", 0)])
def test_patches_keep_their_places_with_or_without_a_class_token(backbone, prefix):
    tokens = torch.arange(-prefix, 16).view(1, -1, 1)
    assert torch.equal(as_map(Encoder(backbone, 3, SIZE), tokens)[0, 0], torch.arange(16).view(4, 4))


@pytest.mark.parametrize(
    "backbone",
    ["test_resnet", "test_convnext", "test_vit3", "pit_ti_224", "levit_128s", "coat_lite_tiny",
     pytest.param("vgg11", marks=pytest.mark.slow),
     pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow)],
)  # fmt: skip
def test_other_families_give_maps(backbone):
    torch.manual_seed(0)
    model = Model(card(backbone=backbone), Encoder(backbone, 3, SIZE))
    pixels, labels, _ = planted(np.random.default_rng(0), 2)
    maps = grad_cam(model, pixels, labels)
    assert maps.shape == (2, SIZE, SIZE)
    assert 0 <= maps.min() < maps.max() == 1
    turned = grad_cam(model, np.rot90(pixels, axes=(1, 2)).copy(), labels)
    assert turned == pytest.approx(np.rot90(maps, axes=(1, 2)), abs=0.01)
    assert all(parameter.grad is None for parameter in model.parameters())
