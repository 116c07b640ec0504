import colorsys

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from embryo_dist.comparison.perturbations import perturbations
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.models.encoder import as_images

KINDS = {
    (3, True): ["contrast", "saturation", "hue", "texture", "shape"],
    (3, False): ["contrast", "plane blend", "plane shift", "texture", "shape"],
    (7, False): ["contrast", "plane blend", "plane shift", "texture", "shape"],
    (1, False): ["contrast", "texture", "shape"],
}


def grid(channels=3, colour=True, size=50):
    stored = Preprocessing(size=size, channels=channels, colour=colour)
    return {(how.name, how.strength): how for how in perturbations(stored, texture_window=7)}


def noise(channels=3, count=1, spread=12):
    level = np.linspace(90, 160, channels)
    return np.random.default_rng(0).normal(level, spread, (count, 50, 50, channels)).astype(np.uint8)


def perturbed(how, pixels):
    return how(as_images(torch.as_tensor(pixels))).permute(0, 2, 3, 1).numpy() * 255


@pytest.mark.parametrize(("channels", "colour"), KINDS)
def test_each_kind_of_image_has_its_own_and_no_image_affects_another(channels, colour):
    own = grid(channels, colour)
    assert list(dict.fromkeys(name for name, _ in own)) == KINDS[channels, colour]
    pixels = noise(channels, count=3, spread=6)
    for how in own.values():
        together = perturbed(how, pixels)
        assert together.shape == pixels.shape and np.abs(together - pixels).max() > 0.5
        np.testing.assert_allclose(together[2:], perturbed(how, pixels[2:]), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "oracle"), [("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)]
)
def test_blends_equal_pillows(name, oracle):
    pixels = noise()
    expected = oracle(Image.fromarray(pixels[0])).enhance(0.75)
    np.testing.assert_allclose(perturbed(grid()[name, 0.25], pixels)[0], expected, atol=1.2)


def test_hue_turns_the_colour_wheel():
    pixels = noise()
    hsv = [colorsys.rgb_to_hsv(*rgb) for rgb in pixels[0, 0].astype(float)]
    expected = [colorsys.hsv_to_rgb((h + 0.25) % 1, s, v) for h, s, v in hsv]
    np.testing.assert_allclose(perturbed(grid()["hue", 0.25], pixels)[0, 0], expected, atol=0.01)


@pytest.mark.parametrize("colour", [True, False])
def test_texture_goes_while_an_edge_and_the_channels_stay(colour):
    pixels = noise(spread=8)
    pixels[:, :, 25:] //= 4
    smooth = perturbed(grid(colour=colour)["texture", 15], pixels)[0]
    assert smooth[:, :20].std((0, 1)).max() < 3
    assert smooth[:, :20].mean((0, 1)) == pytest.approx([90, 125, 160], abs=3)
    assert (smooth[:, 24] - smooth[:, 25]).mean() > 0.8 * (125 - 125 / 4)


def test_shape_rolls_bars_alternately_by_5_to_10_pixels():
    pixels = np.zeros((1, 100, 100, 3), np.uint8)
    pixels[:, :, 25] = 255
    shifts = perturbed(grid(size=100)["shape", 25], pixels)[0].argmax(1) - 25  # [rows, channels]
    bars = shifts[::4, 0]
    assert (shifts == bars.repeat(4)[:, None]).all()
    assert set(bars[::2]) <= set(range(5, 11)) and set(-bars[1::2]) <= set(range(5, 11))


def test_planes_blend_into_the_central_one_and_shift_upwards():
    pixels, own = noise(), grid(colour=False)
    np.testing.assert_allclose(perturbed(own["plane blend", 1], pixels), pixels[..., [1, 1, 1]], atol=1e-3)
    np.testing.assert_allclose(perturbed(own["plane shift", 1], pixels), pixels[..., [1, 2, 2]], atol=1e-3)


@pytest.mark.parametrize(("size", "bars"), [(224, [5, 10, 25]), (48, [2, 5, 12]), (8, [2])])
def test_a_small_image_gets_fewer_bars(size, bars):
    assert [strength for name, strength in grid(size=size) if name == "shape"] == bars
