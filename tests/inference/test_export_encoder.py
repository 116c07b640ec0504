import json
import sys

import pytest
import timm
import torch
import transformers

from embryo_dist import ExportConfig, UserError, export
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.training import Recipe
from embryo_dist.models.backbone import plan_backbone
from embryo_dist.models.saved import Card, Model, save_model
from tests.models.published import normalised, timm_folder, transformers_folder


def unlabelled_model(file, name, channels=3):
    backbone = plan_backbone(Recipe(backbone=str(name), pretrained=False), (32, 32, channels))
    stored = Preprocessing(size=32, channels=channels)
    card = Card(
        backbone=backbone.name, architecture=backbone.architecture, method="simclr", preprocessing=stored
    )
    save_model(Model(card, encoder := backbone.build()), file)
    return encoder


@pytest.mark.parametrize(
    ("name", "channels"),
    [("test_resnet.r160_in1k", 5), ("test_vit", 1), ("test_convnext", 3), (timm_folder, 3)],
)
def test_timm_loads_it_and_gives_the_same_features(name, channels, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    encoder = unlabelled_model(
        tmp_path / "model", name(tmp_path / "source") if callable(name) else name, channels
    )
    out = export(ExportConfig(run=tmp_path / "model", out=tmp_path / "out", encoder=True))
    theirs, images = (
        timm.create_model(f"local-dir:{out}", pretrained=True).eval(),
        torch.rand(2, channels, 32, 32),
    )
    inputs = normalised(images, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    torch.testing.assert_close(theirs(inputs), encoder(images))
    again = plan_backbone(Recipe(backbone=str(out)), (32, 32, channels)).build()
    torch.testing.assert_close(again(images), encoder(images))


def test_transformers_loads_it_and_gives_the_same_features(tmp_path):
    encoder = unlabelled_model(
        tmp_path / "model", transformers_folder(tmp_path / "secret", "vit_mae"), channels=1
    )
    out = export(ExportConfig(run=tmp_path / "model", out=tmp_path / "out", encoder=True))
    images, preprocessor = (
        torch.rand(2, 1, 32, 32),
        json.loads((out / "preprocessor_config.json").read_text()),
    )
    inputs = normalised(images, preprocessor["image_mean"], preprocessor["image_std"])
    outputs = transformers.AutoModel.from_pretrained(out)(inputs, interpolate_pos_encoding=True)
    torch.testing.assert_close(outputs.last_hidden_state[:, 0], encoder(images))
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())


def test_it_replaces_only_an_encoder_that_it_wrote(tmp_path):
    unlabelled_model(file := tmp_path / "model.safetensors", "test_resnet")
    unlabelled_model(tmp_path / "other" / "model.safetensors", "cbr-tiny")
    for _ in range(2):
        export(ExportConfig(run=file, out=tmp_path / "out", encoder=True))
    for out in (tmp_path, tmp_path / "other", timm_folder(tmp_path / "published")):
        with pytest.raises(UserError, match="choose another --out"):
            export(ExportConfig(run=file, out=out, encoder=True))
    with pytest.raises(UserError, match="timm has no cbr-tiny"):
        export(ExportConfig(run=tmp_path / "other", out=tmp_path / "out", encoder=True))
