"""The defaults that follow the batch."""

from dataclasses import replace

import pytest

from embryo_dist import UserError
from embryo_dist.runs import Run
from embryo_dist.training.defaults import with_defaults
from embryo_dist.training.plan import plan
from embryo_dist.training.train import epochs
from embryo_dist.tune.start import check_resumable
from tests.training.stepping import tiny


def resolved(ranks=1, samples=2306, pretrained=True, **options):
    config = tiny("data", "run", **{"batch_size": None} | options)
    found = with_defaults(config, None, ranks=ranks, samples=samples, pretrained=pretrained)
    return found.batch_size, found.lr, found.patience


def test_the_rate_follows_the_batch_from_the_papers_up_to_a_cap():
    assert resolved() == (16, 1e-5, 30)
    assert resolved(batch_size=4) == (4, 1e-5, 30)
    assert resolved(ranks=3) == (48, 3e-5, 30)
    assert resolved(ranks=8) == resolved(batch_size=128) == (128, 8e-5, 30)
    assert resolved(ranks=32) == (512, 1e-4, 50)
    assert resolved(ranks=8, samples=32) == (32, 2e-5, 200)
    assert resolved(ranks=8, pretrained=False)[1] == 1e-3


@pytest.mark.parametrize("samples", [130, 490, 2306, 10**6])
@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_patience_lasts_200_steps_at_least(ranks, samples):
    batch, _, patience = resolved(ranks, samples)
    assert patience >= 30 and patience * (samples // batch) >= 200


def test_given_values_are_obeyed():
    assert resolved(ranks=8, samples=490, lr=1e-5, patience=3) == (128, 1e-5, 3)


def test_a_stored_run_keeps_its_values_and_a_stored_sweep_is_not_mixed(blob_shards, tmp_path):
    stored = tiny(blob_shards, tmp_path / "run", batch_size=48, lr=1e-5, patience=30)
    next(epochs(stored))
    again = replace(stored, batch_size=None, lr=None, patience=None)
    assert plan(again, ranks=2).config == Run(stored.out).config()

    check_resumable(stored)
    with pytest.raises(UserError, match="--patience 30, not 200"):
        check_resumable(replace(stored, patience=None))
