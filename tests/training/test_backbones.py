"""Any backbone that is accepted is right: on two ranks, in validation, and in `predict`."""

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

from embryo_dist import BuildConfig, PredictConfig, build_shards, predict, train
from embryo_dist.distributed.world import alone
from embryo_dist.models.dry_run import dry_run
from embryo_dist.models.encoder import Encoder
from embryo_dist.runs import Run
from embryo_dist.tables import read_table
from tests.training.stepping import default_dtype, on_ranks, take_steps, tiny

# The smallest member of each family, or one close to it.
FAMILIES = [
    "test_byobnet",
    "cait_xxs24_224",
    "coat_lite_tiny",
    "convit_tiny",
    "convnext_atto",
    "crossvit_tiny_240",
    "cs3darknet_focus_s",
    "deit_tiny_distilled_patch16_224",
    "densenet121",
    "dla46x_c",
    "edgenext_xx_small",
    "efficientformerv2_s0",
    "tinynet_e",
    "efficientvit_b0",
    "efficientvit_m0",
    "eva02_tiny_patch14_224",
    "fasternet_t0",
    "fastvit_t8",
    "ghostnet_050",
    "inception_next_atto",
    "levit_128s",
    "mambaout_femto",
    "maxvit_pico_rw_256",
    "lcnet_035",
    "mobilevit_xxs",
    "test_nfnet",
    "pit_ti_224",
    "pvt_v2_b0",
    "regnetx_002",
    "repvit_m0_9",
    "test_resnet",
    "rexnet_100",
    "starnet_s050",
    "tiny_vit_5m_224",
    "test_vit",
    "xcit_nano_12_p16_224",
]
SIZE = 64


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    (folder / "images").mkdir()
    labels = pd.DataFrame(
        {"embryo": range(14), "split": ["train"] * 10 + ["test"] * 4, "viability": [0, 1] * 7}
    )
    labels.to_csv(folder / "labels.csv", index=False)
    for embryo in labels["embryo"]:
        noise = random.integers(256, size=(8, 8), dtype=np.uint8)
        cv2.imwrite(str(folder / "images" / f"{embryo}.png"), cv2.resize(noise, (SIZE, SIZE)))
    source = {"images": folder / "images", "labels": folder / "labels.csv", "group_by": "embryo"}
    build_shards(BuildConfig(**source, crop="none", size=SIZE, synthetic=True, out=folder / "shards"))
    return folder


def assert_equal_gradients(backbones, frames, folder):
    """Three embryos, so that the ranks' shares are uneven."""
    recipe = {"pretrained": False, "optimizer": "sgd", "batch_size": 3}
    configs = {name: tiny(frames / "shards", folder / name, backbone=name, **recipe) for name in backbones}
    shared = on_ranks(
        {name: (config, 2, torch.float64) for name, config in configs.items()}, 2, folder / "two"
    )
    for name, config in configs.items():
        with default_dtype(torch.float64):
            expected = take_steps(config, alone(), 2)
        for part in ("moments", "weights"):
            ours, theirs = (
                torch.cat([tensor.double().flatten() for tensor in outcome[part].values()])
                for outcome in (shared[name][1], expected)
            )
            # Some families take a norm or a softmax in float32, whatever they are given.
            assert (ours - theirs).norm() < 1e-4 * theirs.norm(), f"the {part} of {name}"


def test_batchnorm_over_tokens_and_an_unused_parameter(frames, tmp_path):
    assert dry_run("efficientvim_m1", 1, SIZE, "all")
    assert_equal_gradients(["levit_128s", "efficientvim_m1"], frames, tmp_path)


def test_an_encoder_in_eval_mode_follows_its_weights():
    torch.manual_seed(0)
    used, fresh = (Encoder("tiny_vit_5m_224", 1, 32) for _ in range(2))
    images = torch.rand(2, 1, 32, 32)
    for name, parameter in fresh.named_parameters():
        if name.endswith("attention_biases"):
            torch.nn.init.normal_(parameter)
    used(images)
    used.load_state_dict(fresh.state_dict())
    assert torch.equal(used(images), fresh(images))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "backbones", [FAMILIES[start : start + 6] for start in range(0, len(FAMILIES), 6)], ids="+".join
)
def test_two_ranks_give_the_gradients_of_one(backbones, frames, tmp_path):
    assert_equal_gradients(backbones, frames, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", FAMILIES)
def test_predict_gives_the_runs_own_scores(backbone, frames, tmp_path, capsys):
    run = Run(tmp_path / "run")
    train(tiny(frames / "shards", run.folder, backbone=backbone, pretrained=False, batch_size=5, lr=2e-3))
    assert run.report_file.exists(), capsys.readouterr().out
    scores = predict(PredictConfig(runs=(run.folder,), images=frames / "images", out=tmp_path / "scores.csv"))
    expected = read_table(run.predictions_file).set_index("embryo")["score"].astype(float)
    found = scores.set_index("embryo")["score"][expected.index]
    assert list(found) == pytest.approx(list(expected), abs=1e-3)
