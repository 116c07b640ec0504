from dataclasses import replace

import pytest
import torch

from embryo_dist import UserError
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.models import heads
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.saved import Model, load_model, save_model
from tests.evaluation import simulating


def shell(backbone, channels=3):
    with torch.device("meta"):
        return Encoder(backbone, channels, 224)


@pytest.mark.parametrize(
    ("name", "count"), [("cbr-tiny", 1_078_560), ("cbr-large-wide", 8_440_896), ("cbr-large-tall", 8_536_608)]
)
def test_cbr_networks_have_the_papers_sizes(name, count):
    assert sum(parameter.numel() for parameter in shell(name).parameters()) == count


@pytest.mark.parametrize(
    ("backbone", "blocks", "width", "last"),
    [
        ("resnet50", 5, 2048, {"layer4"}),
        ("vgg16", 6, 4096, {"pre_logits"}),
        ("convnext_tiny", 4, 768, {"stages", "head"}),
        ("vit_small_patch14_dinov2", 12, 384, {"blocks", "norm"}),
    ],
)
def test_blocks_are_counted_from_the_output(backbone, blocks, width, last):
    encoder = shell(backbone, channels=5)
    assert encoder(torch.empty(2, 5, 224, 224, device="meta")).shape == (2, width) == (2, encoder.width)
    encoder.unfreeze(1)
    assert {name.split(".")[1] for name, value in encoder.named_parameters() if value.requires_grad} == last
    encoder.unfreeze(blocks)
    assert all(parameter.requires_grad for parameter in encoder.parameters())
    assert all("BatchNorm" in type(module).__name__ for module in encoder.modules() if module.training)
    with pytest.raises(UserError, match=f"has {blocks} blocks"):
        encoder.unfreeze(blocks + 1)


def test_the_clustering_head_follows_its_formula():
    centres, features = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)).double() + 100
    closeness = 1 / (1 + torch.cdist(features, centres) ** 2)
    torch.testing.assert_close(
        heads.Clustering(centres)(features), closeness / closeness.sum(1, keepdim=True)
    )


def test_the_fourier_head_approximates_a_gaussian_kernel(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(heads, "WIDTH", 50_000)
    head, (a, b) = heads.RandomFourier(8), torch.randn(2, 8)
    assert not list(head.parameters())
    assert (2 * head(a) * head(b)).mean().item() == pytest.approx(
        torch.exp(-(a - b).square().sum() / 8).item(), abs=0.02
    )


def test_a_model_file_holds_the_whole_model_and_damage_is_named(tmp_path):
    card = replace(simulating.card(), preprocessing=Preprocessing(size=16, channels=1))
    model, images, path = (
        Model(card, Encoder("cbr-tiny", 1, 16)),
        torch.rand(2, 1, 16, 16),
        tmp_path / "model",
    )
    save_model(model, path)
    assert load_model(path).card == card and torch.equal(load_model(path)(images), model(images))
    path.write_bytes(path.read_bytes().replace(b'"format":"3"', b'"format":"9"'))
    with pytest.raises(UserError, match="format 9"):
        load_model(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(UserError, match="damaged"):
        load_model(path)


@pytest.mark.parametrize("side", [7, 8])
def test_vggs_dense_layer_is_timms_convolution(side):
    with torch.device("meta"):
        dense = type(Encoder("vgg16", 3, 224).net.pre_logits.fc1)
    assert dense is not torch.nn.Conv2d
    layer, maps = dense(6, 5, 7), torch.randn(2, 6, side, side)
    torch.testing.assert_close(layer(maps), torch.nn.functional.conv2d(maps, layer.weight, layer.bias))
