"""Synthetic files that each format stored must open, whole, in every release. Never write them again."""

import hashlib
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from embryo_dist import TrainConfig, UserError, VerifyConfig, train, verify_shards
from embryo_dist.cli import main
from embryo_dist.detector.finder import load_detector
from embryo_dist.inference.outliers import excess
from embryo_dist.models.encoder import as_images
from embryo_dist.models.features import over_symmetries
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.shards.copies import find_copies
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from embryo_dist.targets.scores import to_table
from embryo_dist.training import checkpoint
from tests import packing

STORED = Path(__file__).with_name("1")
OPTIONS = {"method": "ce", "backbone": "test_efficientnet", "pretrained": False, "unfreeze": 2, "epochs": 3}


def test_shards_are_whole():
    shards = verify_shards(VerifyConfig(shards=STORED / "shards"))
    assert shards.samples["split"].value_counts().to_dict() == {"train": 42, "val": 12, "test": 13}
    assert shards.manifest.labels["viability"] == ("nonviable", "viable")
    assert shards.manifest.preprocessing.planes == (-15, 0, 15)
    assert hashlib.sha256(shards.read(np.arange(67))).hexdigest().startswith("991fac7da074f44c")


def test_a_model_gives_the_scores_that_it_gave():
    shards, model = open_shards(STORED / "shards"), load_model(STORED / "model.safetensors")
    expected = read_table(STORED / "predictions.csv")
    rows = shards.samples.reset_index().set_index("embryo")["index"][expected["embryo"]]
    scores = over_symmetries(model, as_images(torch.from_numpy(shards.read(rows)))).softmax(1)[:, -1]
    assert scores.tolist() == pytest.approx(list(expected["score"].astype(float)), abs=1e-3)
    assert (str(*model.card.targets), model.card.hpi) == ("viability (nonviable, viable)", 115)
    assert (model.format, model.summary) == (1, {})
    assert model.card.preprocessing == shards.manifest.preprocessing


def test_a_model_of_format_2_scores_and_withholds_as_it_did():
    folder = STORED.with_name("2")
    model, sample = load_model(folder / "model.safetensors"), np.load(folder / "sample.npy")
    pixels = np.stack([sample, 255 - sample, sample // 3])
    with torch.no_grad():
        features = over_symmetries(model.encoder, as_images(torch.from_numpy(pixels)))
        assert model.classifier(features).softmax(1)[0, -1].item() == pytest.approx(0.701, abs=1e-3)
    found = excess(model.summary, pixels.__getitem__, np.arange(3), features)
    assert found.tolist() == pytest.approx([0.524, 2.096, 2.348], rel=0.01)
    assert (model.format, model.card.preprocessing.camera.frame) == (2, (250, 250))


def test_a_model_of_format_3_scores_each_target_as_it_did():
    """predictions.csv has the samples' covariates, one of them missing, and what their run made of them."""
    folder = STORED.with_name("3")
    model, expected = load_model(folder / "model.safetensors"), read_table(folder / "predictions.csv")
    assert [target.kind for target in model.card.targets] == ["transfer", "binary", "ordinal", "numeric"]
    with torch.no_grad():
        features = over_symmetries(
            model.encoder, as_images(torch.from_numpy(np.load(folder / "samples.npy")))
        )
    unlabelled = expected.assign(**{target.name: "" for target in model.card.targets})
    found = to_table(model.scores(features, unlabelled), "test")
    for name in expected.columns.drop(["embryo", "age", "clinic"]):
        if pd.api.types.is_float_dtype(found[name]):
            assert list(found[name]) == pytest.approx(list(expected[name].astype(float)), rel=1e-4, abs=1e-3)
        else:
            assert list(found[name]) == list(expected[name])


def test_a_checkpoint_resumes_to_the_model_that_it_led_to(tmp_path, capsys):
    shutil.copytree(STORED / "checkpoints", Run(tmp_path).checkpoints)
    saved = checkpoint.load_newest(Run(tmp_path).checkpoints)
    (file,) = (STORED / "checkpoints").iterdir()
    assert sum(map(len, (saved.weights, saved.moments, saved.best))) == len(safetensors.torch.load_file(file))

    usual = {"batch_size": 8, "precision": "fp32", "wandb": "disabled"}
    train(TrainConfig(data=STORED / "shards", out=tmp_path, **OPTIONS, **usual))
    assert "resuming from step 9" in capsys.readouterr().out
    found, expected = (load_model(folder / "model.safetensors").state_dict() for folder in (tmp_path, STORED))
    kernels = [name for name, tensor in expected.items() if tensor.ndim == 4]
    missed, moved = (
        torch.cat([(other[name] - expected[name]).flatten() for name in kernels]).norm()
        for other in (found, saved.weights)
    )
    assert missed < 0.05 * moved


def test_a_run_that_0_2_0_left_interrupted_finishes_as_it_would_have(tmp_path, capsys):
    """0.2.0 was stopped by SIGTERM after the first epoch. finished-run is how it then carried on itself."""
    out = shutil.copytree(STORED / "interrupted-run", tmp_path / "run")
    logged = (out / "metrics.jsonl").read_text()
    options = "--backbone test_efficientnet --no-pretrained --unfreeze 1 --epochs 3 --batch-size 8"
    options += " --precision fp32 --wandb disabled"
    assert main(["train", f"--data={STORED / 'shards'}", f"--out={out}", *options.split()]) == 0
    assert "resuming from step 5" in capsys.readouterr().out
    assert (out / "metrics.jsonl").read_text().startswith(logged)

    def losses(folder):
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line["loss"] for line in lines if "loss" in line}

    finished = STORED / "finished-run"
    assert losses(out) == pytest.approx(losses(finished), rel=2e-3)
    found, expected = (read_table(folder / "predictions.csv") for folder in (out, finished))
    assert found[["embryo", "split", "label"]].equals(expected[["embryo", "split", "label"]])
    np.testing.assert_allclose(found["score"].astype(float), expected["score"].astype(float), atol=2e-3)


def test_a_detector_finds_what_it_found():
    frame = cv2.imread(str(STORED / "frame.jpg"), cv2.IMREAD_GRAYSCALE)
    found = load_detector(STORED / "detector.safetensors")(frame)
    assert (found.x, found.y, found.diameter) == pytest.approx((141.04, 119.20, 110.47), abs=0.1)


def test_shards_of_format_2_are_whole():
    shards = verify_shards(VerifyConfig(shards=STORED.with_name("2") / "shards"))
    assert (shards.manifest.format, shards.manifest.preprocessing.camera.frame) == (2, (250, 250))
    assert shards.samples["split"].value_counts().to_dict() == {"test": 15, "val": 14, "train": 13}
    assert (
        hashlib.sha256(shards.read(np.arange(len(shards.samples)))).hexdigest().startswith("88d9015f98e93956")
    )
    assert list(find_copies(shards.samples["phash"][:3], shards.samples["phash"])) == [0, 1, 2]


def test_a_new_run_refuses_shards_of_format_1_that_leak(tmp_path):
    old = open_shards(STORED / "shards")
    table, pixels = old.samples[["embryo", "patient", "split", "viability"]], old.read(np.arange(67))
    trained, tested = (table.index[table["split"] == split][0] for split in ("train", "test"))
    respelt, copied = table.copy(), pixels.copy()
    respelt.loc[tested, "patient"], copied[tested] = f"{table['patient'][trained]}.", pixels[trained]
    for what, contents in {"A patient": (pixels, respelt), "A copy of an image": (copied, table)}.items():
        manifest = packing.pack(tmp_path / what, *contents) / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
        with pytest.raises(UserError, match=f"{what} is in two splits"):
            train(TrainConfig(data=manifest.parent, out=tmp_path / "run", **OPTIONS))
