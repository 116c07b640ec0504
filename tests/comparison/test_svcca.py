import math

import numpy as np
import pytest
import scipy.linalg
import torch

from embryo_dist.comparison import svcca
from embryo_dist.comparison.svcca import LayerPair


def similarities(x, y, at_once=1000):
    pair = LayerPair()
    for some_x, some_y in zip(x.split(at_once), y.split(at_once), strict=True):
        pair.add(some_x, some_y)
    return pair.similarities()


def direct(x, y):
    """SVD of the whole matrices, then the cosines of the principal angles between what is kept."""

    def kept(layer):
        points = layer.double().movedim(1, -1).flatten(0, 2).numpy()
        directions, sizes, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
        return directions[:, : np.searchsorted(np.cumsum(sizes**2) / np.sum(sizes**2), 0.99) + 1]

    return np.cos(scipy.linalg.subspace_angles(kept(x), kept(y))).mean()


def layer(images, channels, side):
    """Channels of falling variance, so that the 99% cut drops some."""
    return torch.randn(images, channels, side, side) * 0.7 ** torch.arange(channels).view(-1, 1, 1) + 5


def mixed(x, matrix):
    return torch.einsum("nchw,cd->ndhw", x, matrix)


@pytest.mark.parametrize("seed", range(12))
def test_equals_a_direct_cca_however_the_images_are_batched(seed, monkeypatch):
    torch.manual_seed(seed)
    narrow, wide, side, at_once = (torch.randint(low, 14, ()).item() for low in (2, 2, 2, 1))
    monkeypatch.setattr(svcca, "POINTS_AT_ONCE", 200)
    x = layer(23, narrow, side)
    y = mixed(x, torch.randn(narrow, wide)).relu() + layer(23, wide, side)
    assert similarities(x, y, at_once) == pytest.approx((direct(x, y), direct(x, y.roll(1, 0))), abs=1e-7)


def test_is_one_for_the_same_and_for_rotated_features():
    torch.manual_seed(0)
    x = layer(40, 16, 6)
    rotation = torch.linalg.qr(torch.randn(16, 16)).Q
    assert similarities(x, x)[0] == pytest.approx(1, abs=1e-9)
    assert similarities(x, 3 * mixed(x, rotation) - 7)[0] == pytest.approx(1, abs=1e-9)


def test_the_shuffled_baseline_shows_what_noise_scores():
    torch.manual_seed(0)
    assert similarities(*torch.randn(2, 450, 64, 1, 1)) == pytest.approx((0.33, 0.33), abs=0.02)


def test_the_finer_grid_is_pooled():
    torch.manual_seed(0)
    fine = layer(30, 4, 8)
    coarse = fine.view(30, 4, 4, 2, 4, 2).mean((3, 5))
    assert similarities(fine, coarse)[0] == pytest.approx(1, abs=1e-6)


def test_a_constant_layer_has_no_similarity():
    assert all(map(math.isnan, similarities(torch.full((9, 4, 3, 3), 0.1), layer(9, 4, 3))))


def test_what_is_kept_does_not_grow_with_the_images():
    def kept_bytes(batches):
        pair = LayerPair()
        for _ in range(batches):
            pair.add(layer(4, 8, 4), layer(4, 8, 4))
        held = [value for value in (*vars(pair).values(), *pair._sums.values()) if torch.is_tensor(value)]
        return sum(tensor.untyped_storage().nbytes() for tensor in held)

    assert kept_bytes(50) == kept_bytes(1)
