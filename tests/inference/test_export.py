import json

import numpy as np
import onnxruntime
import pytest
import torch

from embryo_dist import ExportConfig, export
from embryo_dist.evaluation.results import read_scores
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.features import over_symmetries
from embryo_dist.models.saved import Model, save_model
from embryo_dist.outputs import EXPORT, check_output
from embryo_dist.shards.reading import open_shards
from tests.evaluation.simulating import card


def scored(path, pixels):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"pixels": pixels}
    )[0]


def test_onnx_runtime_gives_the_runs_predictions(finished, home, tmp_path, capfd):
    path = export(ExportConfig(run=finished[0].folder, out=tmp_path))
    printed = capfd.readouterr()
    assert (printed.out.count("\n"), printed.err) == (2, "")
    pixels, expected = open_shards(home).read(np.arange(80, 116)), read_scores(finished[0], "test")[0]
    assert scored(path, pixels) == pytest.approx(expected.outputs, abs=1e-4)
    assert scored(path, pixels[:1]) == pytest.approx(expected.outputs[:1], abs=1e-4)
    described = json.loads((tmp_path / "model.json").read_text())
    assert (described["positive"], described["threshold"]) == ("viable", expected.target.threshold)
    assert described["input"]["shape"] == ["embryos", 16, 16, 3]
    assert b"site-packages" not in path.read_bytes()
    check_output(EXPORT, tmp_path)  # The same command may replace both files.


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit"])
def test_other_families_export(backbone, tmp_path):
    torch.manual_seed(0)
    model = Model(card(3, backbone=backbone), Encoder(backbone, 3, 32))
    save_model(model, tmp_path / "model.safetensors")
    pixels = np.random.default_rng(1).integers(0, 256, (5, 32, 32, 3), dtype=np.uint8)
    expected = over_symmetries(model, as_images(torch.tensor(pixels))).softmax(1).detach().numpy()
    path = export(ExportConfig(run=tmp_path / "model.safetensors", out=tmp_path))
    assert scored(path, pixels) == pytest.approx(expected, abs=1e-4)
