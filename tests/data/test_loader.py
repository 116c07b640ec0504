from dataclasses import replace

import numpy as np
import pytest
import torch

from embryo_dist import UserError
from embryo_dist.data.augment import UNIFORMS, augment, draw_paya, draw_simclr
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.world import World, alone
from embryo_dist.training.plan import plan
from embryo_dist.training.setup import make_spec, setup
from tests.training.stepping import tiny

PIPELINE = {"HorizontalFlip": None, "GaussNoise": {"p": 1.0}}


def sampler(samples=50, batch=8, chunk=8, seed=0, rank=0, ranks=1):
    return BatchSampler(samples, batch, chunk, 2, seed, World(torch.device("cpu"), rank, ranks))


def batches(config, steps, world=None):
    with setup(job := plan(config), alone()) as encoder:
        loader = make_spec(job, encoder, alone()).batches
        return list(replace(loader, sampler=replace(loader.sampler, world=world or alone()))(steps))


def views(pixels, draws):
    return augment(pixels, torch.tensor(draws, dtype=torch.float32)[:, None])


@pytest.mark.parametrize("seed", range(20))
def test_ranks_share_out_every_chunk_of_a_batch(seed):
    batch, chunk, ranks = np.random.default_rng(seed).integers(1, [20, 20, 6]).tolist()
    each = [sampler(batch=batch, chunk=chunk, rank=rank, ranks=ranks) for rank in range(ranks)]
    taken = [
        one.positions[one.world.rank][one.chunks[index].here]
        for index in range(len(each[0].chunks))
        for one in each
    ]
    assert np.concatenate(taken).tolist() == list(range(batch))
    assert [part.size for part in each[0].chunks] == [min(chunk, batch - at) for at in range(0, batch, chunk)]


def test_an_epoch_repeats_no_sample_and_epochs_and_seeds_differ():
    first, second = (np.concatenate([sampler().batch(step) for step in range(at, at + 6)]) for at in (0, 6))
    assert len(set(first)) == len(set(second)) == 48
    assert set(first) != set(second)
    assert sampler(seed=1).batch(0).tolist() != first[:8].tolist()


def test_augmentation_depends_on_position_and_not_on_batch_size():
    assert np.array_equal(sampler(batch=4).uniforms(3, 2), sampler(batch=8).uniforms(1, 2)[4:])
    drawn = np.concatenate([sampler().uniforms(step, 2) for step in range(12)])
    assert len(np.unique(drawn)) == drawn.size


def test_streamed_batches_equal_resident_ones(blob_shards, tmp_path):
    resident, streamed = (
        batches(tiny(blob_shards, tmp_path, stream=how), range(3, 12)) for how in ("never", "always")
    )
    assert len(streamed) == 9
    torch.testing.assert_close(streamed, resident, rtol=0, atol=0)


def test_a_users_pipeline_is_seeded_by_position(blob_shards, tmp_path, capsys):
    config = tiny(blob_shards, tmp_path, albumentations=PIPELINE)
    (whole,), (second_half,) = (
        batches(config, range(1)),
        batches(config, range(1), World(alone().device, 1, 2)),
    )
    assert torch.equal(second_half.inputs[0], whole.inputs[0][4:])
    two_epochs = torch.cat([batch.inputs[0] for batch in batches(config, range(12))]).flatten(0, 1)
    assert len(two_epochs.unique(dim=0)) == 12 * 8 * 2
    assert "streamed data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"HorizontalFlipp": None}, "did you mean HorizontalFlip"),
        ({"GaussNoise": {"var_limit": 10}}, "var_limit"),
        ({"Normalize": None}, "leave out Normalize"),
    ],
)
def test_a_wrong_pipeline_is_refused_before_training(transforms, message, blob_shards, tmp_path):
    with pytest.raises(UserError, match=message):
        plan(tiny(blob_shards, tmp_path, albumentations=transforms))


def test_each_of_the_papers_changes_has_probability_one_fifth():
    a, b, _, c, d, _, contrast = draw_paya(np.random.default_rng(0).random((20_000, UNIFORMS))).T
    assert np.abs(a * d - b * c) == pytest.approx(1)  # The embryo's size is a signal.
    assert [np.mean(a * d - b * c < 0), np.mean(b != 0), np.mean(contrast != 1)] == pytest.approx(
        [0.2] * 3, abs=0.01
    )


def test_views_are_the_flips_and_turns_that_were_drawn():
    pixels = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image = pixels[0].permute(2, 0, 1) / 255
    uniforms = np.array([[1, 0, 1, 0, 1, 0], [0, 0, 1, 0, 1, 0], [1, 0, 0, 0.25, 1, 0], [1, 0, 1, 0, 0, 0]])
    expected = [image, image.flip(2), image.rot90(1, (1, 2)), image.mean() + 0.8 * (image - image.mean())]
    torch.testing.assert_close(
        views(pixels.expand(4, -1, -1, -1), draw_paya(uniforms)), torch.stack(expected)
    )


def test_simclr_mixes_the_channels_of_colour_images_only():
    pixels = torch.zeros(64, 16, 16, 3, dtype=torch.uint8)
    pixels[:, 4:12, 4:12, 0] = 200
    uniforms = np.random.default_rng(0).random((64, UNIFORMS))
    planes, colours = (views(pixels, draw_simclr(uniforms, colour=colour)) for colour in (False, True))
    assert planes[:, 1:].std((2, 3)).max() < 1e-6 < planes[:, 0].std((1, 2)).median()
    assert 5 < (colours.std(1).amax((1, 2)) < 1e-4).sum() < 25  # A fifth are grey.
