import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from embryo_dist import UserError
from embryo_dist.distributed.launch import launch
from embryo_dist.distributed.world import World
from embryo_dist.models import feature_cache
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.feature_cache import LIMIT_VARIABLE, cached_features
from embryo_dist.shards.channels import converted
from embryo_dist.shards.reading import open_shards
from tests import packing

CPU = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


@pytest.fixture(scope="module")
def shards(blob_shards):
    return open_shards(blob_shards)


def seeded(channels=3):
    torch.manual_seed(0)
    return Encoder("test_resnet", channels, 32)


@torch.no_grad()
def by_hand(encoder, shards, rows, symmetric):
    images = as_images(torch.from_numpy(shards.read(np.array(rows))))
    views = [side.rot90(turns, (2, 3)) for side in (images, images.flip(3)) for turns in range(4)]
    return torch.stack([encoder(view) for view in views[: 8 if symmetric else 1]]).mean(0)


def images_run(encoder, shards, rows, symmetric=False, world=CPU):
    """How many images the encoder sees for these features, which are checked."""
    counts = []
    with encoder.register_forward_hook(lambda _, inputs, output: counts.append(len(output))):
        found = cached_features(encoder, shards, np.array(rows), world, symmetric=symmetric)
    torch.testing.assert_close(found, by_hand(encoder, shards, rows, symmetric))
    return sum(counts)


def test_each_row_is_computed_once(shards, cache):
    assert images_run(seeded(), shards, [5, 3, 5]) == 2
    assert images_run(seeded(), shards, [3, 4, 5, 90]) == 2
    assert images_run(seeded(), shards, [3, 6], symmetric=True) == 16
    assert images_run(seeded(), shards, [6, 3], symmetric=True) == 0
    assert images_run(seeded(), shards, [90, 6, 3]) == 0
    assert images_run(seeded(), replace(shards, samples=shards.samples[3:]), [0, 4]) == 1
    assert cached_features(seeded(), shards, np.arange(0), CPU, symmetric=True).shape == (0, seeded().width)
    assert {path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir())} == {0}


def test_other_weights_layers_or_shards_are_not_taken_for_these(shards, tmp_path):
    encoder = seeded()
    images_run(encoder, shards, [0])
    encoder.net.conv1[0].weight.data[0] += 1  # As a fused optimiser does, unseen by autograd.
    assert images_run(encoder, shards, [0]) == 1
    encoder.net.bn1.running_mean += 1
    assert images_run(encoder, shards, [0]) == 1
    encoder.net.act1 = torch.nn.GELU()
    assert images_run(encoder, shards, [0]) == 1
    assert images_run(encoder, open_shards(packing.blobs(tmp_path / "other", prefix="x")), [0]) == 1


def test_each_plane_of_the_same_shards_has_its_own_features(shards):
    stored = replace(shards.manifest.preprocessing, planes=(-15.0, 0.0, 15.0))
    stack = replace(shards, manifest=replace(shards.manifest, preprocessing=stored))
    planes = [converted(stack, replace(stored, channels=1, planes=(plane,))) for plane in (0.0, 15.0, 0.0)]
    assert [images_run(seeded(1), plane, [0]) for plane in planes] == [1, 1, 0]


def test_an_encoder_in_training_mode_is_not_cached(shards, cache):
    assert images_run(seeded().train(), shards, [0, 1]) == 2
    assert not cache.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-100], lambda data: data[:400] + b"\1\2\3\4" + data[404:], lambda data: b""],
    ids=["cut off", "overwritten", "empty"],
)
def test_a_damaged_file_is_computed_again(damage, shards, cache):
    images_run(seeded(), shards, [0, 1])
    [file] = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [images_run(seeded(), shards, [0, 1]) for _ in range(2)] == [2, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(shards, cache):
    cache.parent.write_text("a file is in the way")
    assert [images_run(seeded(), shards, [0, 1]) for _ in range(2)] == [2, 2]


def test_it_keeps_to_its_limit_and_can_be_switched_off(shards, cache, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    assert images_run(seeded(), shards, [0]) == 1 and not cache.exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "much")
    with pytest.raises(UserError, match="plain number"):
        images_run(seeded(), shards, [0])

    monkeypatch.delenv(LIMIT_VARIABLE)
    for row in (0, 1):
        images_run(seeded(), shards, [row])
    for age, file in enumerate(sorted(cache.iterdir())):
        os.utime(file, (age, age))
    monkeypatch.setenv(LIMIT_VARIABLE, str(2.5 * file.stat().st_size / 2**30))
    assert [images_run(seeded(), shards, [row]) for row in (0, 2, 0, 2, 1)] == [0, 1, 0, 0, 1]
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("suspended", [False, True])
def test_a_job_waits_for_another_that_is_computing_the_same(suspended, shards, monkeypatch):
    first, second, waiter = seeded(), seeded(), World(CPU.device)
    begun, go_on = threading.Event(), threading.Event()

    def pause(*_):
        begun.set()
        go_on.wait()

    first.register_forward_hook(pause)
    if suspended:
        monkeypatch.setattr(feature_cache, "IDLE_SECONDS", -1)
    else:
        monkeypatch.setattr(waiter.watchdog, "beat", go_on.set)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(cached_features, first, shards, np.arange(3), CPU, symmetric=False)
        begun.wait()
        try:
            assert images_run(second, shards, range(4), world=waiter) == (4 if suspended else 1)
        finally:
            go_on.set()
        other.result()


def with_a_cache_a_rank(options, world):
    shards, folder = options
    os.environ["EMBRYO_DIST_CACHE"] = str(folder / str(world.rank))
    images_run(seeded(), shards, [[0], [1, 2, 3]][world.rank])
    asked = [range(4), range(5), range(5)]
    yield {"counts": world.all_gather([images_run(seeded(), shards, rows, world=world) for rows in asked])}


def test_ranks_with_different_caches_share_the_work_and_agree(shards, tmp_path):
    [line] = launch(with_a_cache_a_rank, (shards, tmp_path), 2)
    assert line["counts"] == [[2, 1, 0], [1, 0, 0]]
