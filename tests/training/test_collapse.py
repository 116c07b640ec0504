"""An epoch whose outputs have collapsed to one point is never the model."""

import pytest
import torch

from embryo_dist import UserError, train
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.training.logger import MetricsLogger
from tests.training.stepping import tiny


def test_a_run_that_collapses_at_once_has_no_model(blob_shards, tmp_path):
    for _ in range(2):  # Nor does running it again finish it.
        with pytest.raises(UserError, match=r"collapsed.*lower --lr") as failure:
            train(tiny(blob_shards, tmp_path, lr=1e6))
    assert failure.value.exit_status == 1
    assert not Run(tmp_path).model_file.exists() and not Run(tmp_path).results_file.exists()


def test_a_run_that_collapses_later_keeps_its_sound_epoch(blob_shards, tmp_path, monkeypatch, capsys):
    train(tiny(blob_shards, tmp_path / "one", epochs=1))
    monkeypatch.setattr(MetricsLogger, "collapsed", property(lambda logger: logger._state.step > 6))
    train(tiny(blob_shards, tmp_path / "many", epochs=9, patience=2))
    assert capsys.readouterr().out.count("not kept: the outputs have collapsed") == 2
    one, many = (load_model(Run(tmp_path / name).model_file).state_dict() for name in ("one", "many"))
    torch.testing.assert_close(many, one, rtol=0, atol=0)
