"""Encoders that users bring: each gives the features that its own library gives, or is refused."""

import argparse
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers

from embryo_dist import ExportConfig, UserError, export, train
from embryo_dist.cli import main
from embryo_dist.comparison.measure import activations
from embryo_dist.config.training import Recipe
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.models.backbone import plan_backbone
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks import transformers_models
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from tests.models.published import edit_config, normalised, timm_folder, transformers_folder
from tests.training.stepping import tiny

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def planned(backbone, channels=3, **options):
    return plan_backbone(Recipe(backbone=str(backbone), **options), (32, 32, channels))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The place in an otherwise empty hub cache for the files of lab/model."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "models--lab--model/refs").mkdir(parents=True)
    (tmp_path / "models--lab--model/refs/main").write_text("0" * 40)
    return tmp_path / "models--lab--model/snapshots" / ("0" * 40)


@pytest.mark.parametrize("family", transformers_models.FAMILIES)
def test_a_transformers_model_gives_its_own_features(family, tmp_path):
    encoder = planned(transformers_folder(tmp_path, family)).build()
    theirs = transformers.AutoModel.from_pretrained(tmp_path)
    theirs.config.mask_ratio = 0.0
    resized = {"interpolate_pos_encoding": True} if family.startswith(("vit", "deit", "ijepa")) else {}
    outputs = theirs(normalised(IMAGES), **resized)
    if family == "ijepa":
        expected = outputs.last_hidden_state.mean(1)
    else:
        expected = outputs.last_hidden_state[:, 0] if resized else outputs.pooler_output.flatten(1)
    torch.testing.assert_close(encoder(IMAGES), expected)

    encoder.unfreeze(1)
    trained = [parameter.requires_grad for parameter in encoder.parameters()]
    assert len(encoder.blocks()) == 2 and trained == sorted(trained) and len(set(trained)) == 2


def test_vit_mae_sees_every_patch_in_its_place(tmp_path):
    encoder = planned(transformers_folder(tmp_path, "vit_mae")).build()
    assert torch.equal(encoder(IMAGES), encoder(IMAGES))
    marked = IMAGES.clone()
    marked[:, :, 8:16, 24:] = 5
    (_, before), (_, after) = (activations(encoder, images)[1][0] for images in (IMAGES, marked))
    assert before.shape[2:] == (4, 4) and (after - before).norm(dim=1).flatten(1).argmax(1).tolist() == [7, 7]


@pytest.mark.parametrize("family", ["dinov2", "resnet"])
def test_one_plane_is_read_as_grey(family, tmp_path):
    transformers_folder(tmp_path, family).joinpath("preprocessor_config.json").write_text(
        '{"do_normalize": false}'
    )
    grey, colour = (planned(tmp_path, channels).build() for channels in (1, 3))
    torch.testing.assert_close(grey(IMAGES[:, :1]), colour(IMAGES[:, [0, 0, 0]]))
    assert planned(tmp_path, 7).build()(torch.rand(2, 7, 32, 32)).shape == (2, 16)


def test_names_on_the_hub_are_found_in_its_cache(hub_cache):
    timm_folder(hub_cache)
    theirs = timm.create_model(f"local-dir:{hub_cache}", pretrained=True, num_classes=0, img_size=32).eval()
    for name in ("hf-hub:lab/model", "lab/model"):
        backbone = planned(name)
        assert backbone.name == backbone.option == name
        torch.testing.assert_close(backbone.build()(IMAGES), theirs(normalised(IMAGES)))
    with pytest.raises(UserError, match=r"lab/other/resolve/main/config\.json could not be downloaded"):
        planned("lab/other")


def test_a_model_opens_without_its_folder_and_holds_no_path(blob_shards, tmp_path):
    folder, run = transformers_folder(tmp_path / "secret"), Run(tmp_path / "run")
    before = planned(folder).build().state_dict()
    train(tiny(blob_shards, run.folder, backbone=str(folder), unfreeze=1, epochs=1, devices=2))
    shutil.rmtree(folder)
    assert b"secret" not in run.model_file.read_bytes() and run.report_file.exists()
    after = load_model(run.model_file).encoder.state_dict()
    changed = {name.split(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"layers", "layernorm"}
    heir = plan_backbone(Recipe(init=run.folder), (32, 32, 3)).build()
    assert all(torch.equal(value, after[name]) for name, value in heir.state_dict().items())


def test_a_model_saved_under_an_earlier_release_of_transformers_opens(tmp_path):
    backbone = planned(transformers_folder(tmp_path, "vit_msn"))
    encoder, fresh = backbone.build(), Encoder(backbone.name, 3, 32, backbone.architecture)
    earlier = {
        f"net.model.{key}": value for key, value in safetensors.torch.load_file(backbone.weights).items()
    }
    assert not earlier.keys() <= encoder.state_dict().keys()
    fresh.load_state_dict(earlier | {"mean": encoder.mean, "std": encoder.std})
    assert torch.equal(fresh(IMAGES), encoder(IMAGES))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"auto_map": {"AutoModel": "model.Mine"}}, "brings its own code"),
        ({"model_type": "bert"}, "type bert cannot be an encoder"),
        ({"num_hidden_layers": 3}, r"they lack \d+ tensors, such as layers\.2"),
        ({"num_hidden_layers": 1}, "no place for"),
        ({"intermediate_size": 24}, r"is \[32\], not \[24\]"),
        ({"patch_size": 40}, "does not run on 32 px"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(change, message, tmp_path):
    edit_config(transformers_folder(tmp_path), **change)
    with pytest.raises(UserError, match=message):
        planned(tmp_path)


def test_neither_a_folder_nor_a_saved_model_chooses_the_attention_code(tmp_path):
    theirs = {"attn_implementation": "eager"}  # The same key can name a kernel on the hub.
    edit_config(transformers_folder(tmp_path), **theirs)
    architecture = planned(tmp_path).architecture
    assert not theirs.keys() & architecture.arguments.keys()
    edited = replace(architecture, arguments=architecture.arguments | theirs)
    assert Encoder("vit_mae", 3, 32, edited).net.model.config._attn_implementation == "sdpa"


def test_plans_of_one_backbone_are_equal(tmp_path):
    assert len({planned(transformers_folder(tmp_path)), planned(tmp_path), planned("cbr-tiny")}) == 2


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = transformers_folder(tmp_path / "models")
    with pytest.raises(UserError, match="There is no folder"):
        planned("models/mistyped")
    (folder / "preprocessor_config.json").unlink()
    assert "normalised as ImageNet" in str(planned("models")) and planned("models").option == str(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        planned(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="`transformers` extra"):
        planned(folder)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "wrap", "left_out"),
    [
        ("plain.bin", lambda state: state, ""),
        ("plain.safetensors", lambda state: under("backbone.", state), ""),
        (
            "double.pt",
            lambda state: under("_orig_mod.", {key: value.double() for key, value in state.items()}),
            "",
        ),
        (
            "checkpoint.pth",
            lambda state: {
                "args": argparse.Namespace(lr=0.1),
                "optimizer": {"state": {0: {"exp_avg": torch.zeros(1)}}},
                "state_dict": under("module.encoder.", state) | {"module.mlp.0.weight": torch.zeros(1)},
            },
            " (leaving out mlp, optimizer)",
        ),
    ],
)
@pytest.mark.parametrize("channels", [3, 2])
def test_a_colleagues_state_dict_is_loaded_whole(name, wrap, left_out, channels, tmp_path):
    theirs, file = timm.create_model("test_resnet", num_classes=5, in_chans=channels).eval(), tmp_path / name
    (safetensors.torch.save_file if "safe" in name else torch.save)(wrap(theirs.state_dict()), file)
    backbone = planned("test_resnet", channels, weights=file)
    assert str(backbone) == f"test_resnet from pretrained weights{left_out}"
    theirs.reset_classifier(0)
    torch.testing.assert_close(backbone.build().net(IMAGES[:, :channels]), theirs(IMAGES[:, :channels]))


def test_a_state_dict_can_fill_a_transformers_model_or_a_cbr_network(tmp_path):
    folder = transformers_folder(tmp_path / "folder", "vit")
    for backbone in (folder, "cbr-tiny"):
        theirs = planned(backbone, pretrained=False).build()
        torch.save({"model": theirs.state_dict()}, tmp_path / "theirs.pt")
        assert torch.equal(planned(backbone, weights=tmp_path / "theirs.pt").build()(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {key: value for key, value in state.items() if key != "bn1.bias"}, "lack 1 tensor"),
        (lambda state: state | {"layer4.1.conv1.weight": torch.zeros(1)}, "no place for 1 tensor"),
        (lambda state: state | {"bn1.bias": torch.zeros(1)}, r"size mismatch for bn1\.bias"),
        (lambda state: state | {"bn1.bias": state["bn1.bias"] * np.nan}, r"NaN in bn1\.bias"),
        (lambda state: timm.create_model("test_vit").state_dict(), "do not fit test_resnet"),
        (lambda state: {"student": state, "teacher": state}, r"under student\. and teacher\."),
        (lambda state: torch.nn.Linear(1, 1), "would run code"),
        (lambda state: [1, 2], "holds no tensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_the_run_begins(spoil, message, blob_shards, tmp_path):
    torch.save(spoil(timm.create_model("test_resnet").state_dict()), file := tmp_path / "theirs.pt")
    with pytest.raises(UserError, match=message):
        train(tiny(blob_shards, tmp_path / "run", backbone="test_resnet", weights=file))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", transformers_models.FAMILIES)
def test_every_command_takes_a_transformers_model(family, blob_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers_folder(tmp_path / "theirs", family)
    edit_config(transformers_folder(tmp_path / "other", family), hidden_act="relu")
    Path("images").mkdir()
    cv2.imwrite("images/e.png", open_shards(blob_shards).read(np.arange(1))[0])
    common = f"--data {blob_shards} --epochs 1 --wandb disabled"
    for line in (
        f"train {common} --backbone theirs --precision bf16 --out a",
        f"train {common} --backbone other --unfreeze 0 --out b",
        "predict a --images images --score-all --gradcam maps --out scores.csv",
        "compare a b --samples 8 --texture-window 3 --out compared",
        "export a --out onnx",  # It checks ONNX Runtime's scores against the model's.
    ):
        assert main(line.split()) == 0, line
    [picture] = (cv2.imread(str(file)) for file in Path("maps").glob("*.png"))
    assert not np.array_equal(picture[:, :32], picture[:, -32:])
    assert len(set(read_table(Path("compared/svcca.csv"))["layer"])) == 2


def test_weights_with_no_record_do_not_pass_for_new_to_the_test(blob_shards, tmp_path):
    def frozen(name, **options):
        return tiny(blob_shards, tmp_path / name, **{"backbone": "test_resnet", "unfreeze": 0} | options)

    assert train(frozen("first", pretrained=False))["notes"] == []
    with pytest.raises(UserError, match="give it as --init"):
        train(frozen("refused", weights=tmp_path / "first" / "model.safetensors"))
    torch.save(
        load_model(tmp_path / "first" / "model.safetensors").encoder.state_dict(), tmp_path / "encoder.pt"
    )
    exported = export(ExportConfig(run=tmp_path / "first", encoder=True, out=tmp_path / "exported"))
    for config in (
        frozen("weights", weights=tmp_path / "encoder.pt"),
        frozen("folder", backbone=str(exported)),
    ):
        assert train(config)["notes"] == [UNCHECKED]
        assert "all new" not in (config.out / "report.html").read_text()
