import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from embryo_dist.cli import main
from embryo_dist.comparison.measure import activations
from embryo_dist.comparison.run import compare
from embryo_dist.config.comparison import CompareConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.saved import load_model
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table, write_table
from embryo_dist.training.train import train
from tests import packing
from tests.browser import open_page
from tests.evaluation.finishing import finish
from tests.ingest.exports import edit


def figures(folder, *, texture, shape):
    """Synthetic: `yes` is grainy if `texture` tells the class, and one solid square if `shape` does.

    A cue that does not tell varies at random, so that a model must learn to ignore it.
    """
    random, number = np.random.default_rng(0), np.arange(160)
    yes = number % 2 == 1
    pixels = np.full((len(number), 32, 32, 1), 90.0)
    for image, solid in zip(pixels, yes & shape, strict=True):
        for _ in range(1 if solid else random.integers(2, 12)):
            height, width = (16, 16) if solid else random.integers(3, 12, 2)
            top, left = random.integers(0, (32 - height, 32 - width))
            image[top : top + height, left : left + width] = 170
    grainy = yes if texture else random.random(len(number)) < 0.5
    pixels += random.normal(0, 1, pixels.shape) * np.where(grainy, 12, 1)[:, None, None, None]
    samples = pd.DataFrame({"embryo": number, "patient": number // 2}).astype(str)
    samples["split"] = np.repeat(["train", "val", "test"], [112, 32, 16])
    samples["kind"] = np.where(yes, "yes", "no")
    return packing.pack(folder, pixels.clip(0, 255).astype(np.uint8), samples)


def compared(*runs, out, **more):
    return compare(CompareConfig(runs=runs, out=out, texture_window=11, **more))


def used(out):
    return read_table(out / "changes.csv").drop_duplicates("key")


@pytest.fixture(scope="module")
def pair(blob_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return finish(blob_shards, folder / "<i>a").folder, finish(
        blob_shards, folder / "b", backbone="resnet10t"
    ).folder


def test_tells_a_texture_model_from_a_shape_model(tmp_path):
    for cue in ("texture", "shape"):
        shards = figures(tmp_path / f"{cue}-shards", texture=cue == "texture", shape=cue == "shape")
        options = {"backbone": "cbr-tiny", "method": "ce", "epochs": 8, "devices": 1, "wandb": "disabled"}
        assert train(TrainConfig(data=shards, out=tmp_path / cue, **options))["test"]["auc"] > 0.9
    both = figures(tmp_path / "both", texture=True, shape=True)
    found = compared(tmp_path / "texture", tmp_path / "shape", data=both, out=tmp_path / "out")
    tests = found.sensitivity.set_index(["perturbation", "strength"])
    texture, shape = tests.loc["texture", 15], tests.loc["shape", 8]
    assert texture.median_difference > 0.1 and shape.median_difference < -0.1
    assert max(texture.p_holm, shape.p_holm) < 0.05
    text = open_page(found.page).text
    assert "Texture: A is more sensitive than B" in text and "Texture: B" not in text
    assert "Shape: B is more sensitive than A" in text and "Shape: A" not in text


def test_a_run_against_itself_shows_no_difference(pair, tmp_path):
    found = compared(pair[0], pair[0], out=tmp_path)
    assert (found.sensitivity["median_change_a"] > 0).any()
    assert (found.sensitivity["median_difference"] == 0).all() and (found.sensitivity["p_value"] == 1).all()
    layers = found.svcca.pivot(index="layer", columns="pair", values="similarity")
    assert layers["A vs B"].tolist() == pytest.approx([1] * 4, abs=1e-6)
    assert (layers.drop(columns="A vs B") < 0.99).all(axis=None)


def test_two_backbones_from_the_command_line(pair, blob_shards, tmp_path):
    arguments = ["compare", *pair, "--data", blob_shards, "--out", tmp_path, "--texture-window", 7]
    assert main(list(map(str, arguments))) == 0
    shards = open_shards(blob_shards)
    val = shards.samples[shards.samples["split"] == "val"]
    assert set(used(tmp_path)["embryo"]) == set(val["embryo"])  # The test split stays blind.

    images = as_images(torch.as_tensor(shards.read(val.index.to_numpy())))
    faded = (images + images.mean((1, 2, 3), keepdim=True)) / 2
    with torch.no_grad():
        a, b = (
            (model(images).softmax(1) - model(faded).softmax(1))[:, 1].abs().numpy()
            for model in (load_model(run / "model.safetensors") for run in pair)
        )
    differences = pd.Series(a - b).groupby(val["patient"].to_numpy()).mean()
    row = pd.read_csv(tmp_path / "sensitivity.csv").query("perturbation == 'contrast' and strength == 0.5")
    assert row["median_difference"].item() == pytest.approx(differences.median(), abs=1e-4)
    assert row["p_value"].item() == pytest.approx(scipy.stats.wilcoxon(differences).pvalue)

    svcca = pd.read_csv(tmp_path / "svcca.csv")
    assert len(svcca) == 5 * 6 and svcca["similarity"].between(0, 1).all()
    modules = svcca.query("pair == 'A vs B'")["modules"].tolist()
    assert (modules[0], modules[-1]) == ("blocks.0 vs act1", "blocks.3 vs layer4")
    page = open_page(tmp_path / "report.html")
    assert len(page.images) == 2 + 5 * 4 and "Plane blend" in page.text and "Hue" not in page.text
    assert "<i>a" in page.text and "i" not in page.tags and "synthetic" in page.text


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("test_vit", 32), ("xcit_nano_12_p16_224", 64), ("swin_tiny_patch4_window7_224", 64)],
)
def test_tokens_and_channels_last_layers_become_maps(backbone, size):
    encoder = Encoder(backbone, 3, size)
    with torch.no_grad():
        _, layers = activations(encoder, torch.rand(2, 3, size, size))
    assert [tuple(output.shape) for _, output in layers] == [
        (2, level["num_chs"], size // level["reduction"], size // level["reduction"])
        for level in encoder.net.feature_info
    ]


def test_blocks_that_give_several_tensors_are_compared_by_their_features():
    with torch.no_grad():
        features, [(name, output)] = activations(Encoder("pit_ti_224", 3, 32), torch.rand(2, 3, 32, 32))
    assert name == "features" and torch.equal(output[:, :, 0, 0], features)


def test_shards_need_no_labels(pair, tmp_path):
    samples = pd.DataFrame({"embryo": list("abc"), "patient": list("abc"), "split": "val"})
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    compared(*pair, data=packing.pack(tmp_path / "s", pixels, samples), out=tmp_path / "out")
    assert set(used(tmp_path / "out")["embryo"]) == set("abc")


def test_patients_that_a_model_has_seen_are_left_out(pair, blob_shards, tmp_path, capsys):
    seen = shutil.copytree(pair[0], tmp_path / "seen")
    more = pd.DataFrame({"patient": ["VAL12", "test18", "test19"], "split": ["train", "train", "val"]})
    write_table(pd.concat([read_table(seen / "patients.csv"), more]), seen / "patients.csv")
    compared(pair[0], seen, out=tmp_path / "out", splits=("train", "val", "test"))
    assert set(used(tmp_path / "out")["patient"]) == {
        *(f"val{number}" for number in range(13, 18)),
        *(f"test{number}" for number in range(20, 24)),
    }
    assert "60 of the 96 images are left out" in capsys.readouterr().out
    with pytest.raises(UserError, match="seen the patients of 48 of the 48"):
        compared(*pair, out=tmp_path / "own", splits=("train",), unrelated_ids=True)


def test_a_few_samples_are_spread_over_the_patients_and_the_work_is_done_once(pair, tmp_path, capsys):
    first = compared(*pair, out=tmp_path, samples=6)
    assert used(tmp_path)["patient"].nunique() == len(used(tmp_path)) == 6
    assert "6 of the 24 images are used" in capsys.readouterr().out
    pd.testing.assert_frame_equal(compared(*pair, out=tmp_path, samples=6).sensitivity, first.sensitivity)
    assert "is done" in capsys.readouterr().out
    edit(tmp_path / "config.yaml", "unrelated_ids: false\n", "")  # As from a release without that option.
    compared(*pair, out=tmp_path, samples=6)
    assert "is done" in capsys.readouterr().out
    report = (pair[0] / "report.html").read_bytes()
    for out in (tmp_path, pair[0]):
        with pytest.raises(UserError, match="choose another --out"):
            compared(*pair, out=out)
    assert (pair[0] / "report.html").read_bytes() == report


def test_runs_that_cannot_be_compared_are_refused(pair, tmp_path):
    grades = finish(
        packing.blobs(tmp_path / "grades", (12, 6, 6), classes=("a", "b", "c")), tmp_path / "other"
    )
    with pytest.raises(UserError, match="two runs of one task"):
        compared(pair[0], grades.folder, out=tmp_path / "out")
    with pytest.raises(UserError, match="--size"):
        compared(*pair, data=packing.blobs(tmp_path / "large", (4, 4, 4), size=48), out=tmp_path / "out")
    with pytest.raises(UserError, match="holds no model"):
        compared(pair[0], tmp_path, out=tmp_path / "out")
    with pytest.raises(UserError, match="two runs, not 1"):
        compared(pair[0], out=tmp_path / "out")
    assert len(compared(grades.folder, grades.folder, out=tmp_path / "out").sensitivity) == 15
