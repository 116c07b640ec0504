import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from embryo_dist import EmbedConfig, UserError, embed, load_model, train
from embryo_dist.cli import main
from embryo_dist.models.encoder import Encoder
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from tests import packing
from tests.models.test_feature_cache import by_hand
from tests.training.stepping import tiny


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    return packing.blobs(tmp_path_factory.mktemp("grey"), (7, 2, 2), size=16, channels=1)


@pytest.fixture(scope="module")
def run(grey, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(tiny(grey, folder, unfreeze=0, batch_size=None))
    return folder


def test_features_and_samples_are_row_for_row(run, grey, tmp_path, monkeypatch):
    monkeypatch.setattr("embryo_dist.models.feature_cache.MOST_ROWS_IN_A_CHUNK", 4)
    assert main(["embed", str(run), "--data", str(grey), "--out", str(tmp_path)]) == 0
    shards, found = open_shards(grey), np.load(tmp_path / "features.npy")
    torch.testing.assert_close(
        torch.from_numpy(found), by_hand(load_model(run).encoder, shards, range(11), True)
    )
    columns = ["embryo", "patient", "split", "viability"]
    assert read_table(tmp_path / "samples.csv")[columns].equals(shards.samples[columns])


def test_two_ranks_read_colour_shards_as_a_grey_model_takes_them(run, tmp_path):
    samples = open_shards(packing.blobs(tmp_path / "grey", (3, 1, 1), size=16, channels=1, prefix="x"))
    pixels, table = samples.read(np.arange(5)), samples.samples[["embryo", "patient", "split"]]
    colour = packing.pack(tmp_path / "colour", pixels.repeat(3, 3), table, colour=True)
    config = EmbedConfig(
        model=run / "model.safetensors", data=colour, out=tmp_path / "out", symmetric=False, devices=2
    )
    expected = by_hand(load_model(run).encoder, samples, range(5), False)
    torch.testing.assert_close(torch.from_numpy(np.load(embed(config))), expected)


def test_a_backbone_by_its_file_or_with_weights(grey, tmp_path):
    file = tmp_path / "test_resnet.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), file)
    expected = by_hand(Encoder("test_resnet", 1, 16, weights=file), open_shards(grey), range(11), True)
    for number, options in enumerate([{"model": file}, {"model": "test_resnet", "weights": file}]):
        found = np.load(embed(EmbedConfig(**options, data=grey, out=tmp_path / str(number))))
        torch.testing.assert_close(torch.from_numpy(found), expected)


def test_mistakes_leave_no_folder(run, grey, blob_shards, tmp_path):
    for options, message in [
        ({"model": "resnett18"}, "did you mean resnet18"),
        ({"model": "cbr-tiny"}, "no published weights"),
        ({"model": "inception_v3"}, "choose another MODEL"),
        ({"model": run, "weights": run / "model.safetensors"}, "has its own weights"),
        ({"model": run, "data": blob_shards}, "same --size"),
    ]:
        with pytest.raises(UserError, match=message):
            embed(EmbedConfig(**{"data": grey, "out": tmp_path / "out"} | options))
    assert not (tmp_path / "out").exists()


def test_it_replaces_only_its_own_features(run, grey, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    embed(EmbedConfig(model=run, data=grey, out=ours))
    (ours / "samples.csv").write_text("with a column added")
    embed(EmbedConfig(model=run, data=grey, out=ours, devices=1))
    assert (ours / "samples.csv").read_text() == "with a column added"
    theirs.mkdir()
    np.save(theirs / "features.npy", np.zeros(1))
    for out, message in [
        (ours, "other options"),
        (theirs, "did not make"),
        (grey, "holds shards"),
        (run, "a run"),
    ]:
        with pytest.raises(UserError, match=message):
            embed(EmbedConfig(model=run, data=grey, out=out, symmetric=False))
