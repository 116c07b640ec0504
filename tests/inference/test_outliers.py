import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import mahalanobis
from sklearn.datasets import load_sample_images

from embryo_dist import BuildConfig, EvaluateConfig, PredictConfig, build_shards, evaluate, predict
from embryo_dist.inference.outliers import Gaussian, image_statistics
from embryo_dist.inference.predict import OUTLIER, UNTIMED
from embryo_dist.models.features import symmetries
from embryo_dist.models.saved import load_model
from tests.browser import Page
from tests.evaluation.finishing import finish

PATTERN = "{embryo}_{hpi}.png"
ODD = ("noise", "inverted", "photograph", "blank")


def cell(random, viable):
    """Synthetic: a grainy disc with a dark rim, under uneven light."""
    y, x = np.mgrid[:48, :48] - random.uniform(22, 26, (2, 1, 1))
    beyond = np.hypot(x, y) - 13 - 4 * viable - random.normal()
    grain = cv2.GaussianBlur(random.normal(0, 0.3, x.shape), (0, 0), 1) * (beyond < 0)
    light = random.uniform(100, 160) + random.normal(0, 0.3) * x
    return (light * (1 + grain - 0.5 * np.exp(-(beyond**2) / 2))).clip(0, 255).astype(np.uint8)


def odd(kind, random):
    if kind == "photograph":
        top, left = random.integers(0, 100, 2)
        photograph = load_sample_images().images[top % 2][top : top + 320, left : left + 320, 1]
        return cv2.resize(photograph, (48, 48), interpolation=cv2.INTER_AREA)
    return {
        "noise": random.integers(0, 256, (48, 48), np.uint8),
        "inverted": 255 - cell(random, 1),
        "blank": np.full((48, 48), random.integers(256), np.uint8),
    }[kind]


def export(folder, images, ending="_115.png"):
    folder.mkdir()
    for name, image in images.items():
        Image.fromarray(image).save(folder / f"{name}{ending}")
    return folder


def built(folder, images, **columns):
    number = np.arange(len(images))
    table = {"embryo": list(images), "patient": [f"{folder.name}{n // 2}" for n in number]}
    table["viability"] = np.array(["nonviable", "viable"])[number % 2]
    pd.DataFrame(table | columns).to_csv(labels := folder / "labels.csv", index=False)
    source = {"images": export(folder / "frames", images), "pattern": PATTERN, "labels": labels}
    return build_shards(BuildConfig(**source, hpi=115, crop="none", size=24, out=folder / "shards")).location


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`viability` has 100 embryos to train on, `quality` the 50 viable ones, and `rare` 20."""
    folder, random, number = tmp_path_factory.mktemp("outliers"), np.random.default_rng(0), np.arange(180)
    shards = built(
        folder,
        {f"e{n}": cell(random, n % 2) for n in number},
        split=np.repeat(["train", "val", "test"], [100, 30, 50]),
        quality=np.where(number % 2, np.where(number % 4 == 1, "high", "low"), ""),
        rare=np.where(number % 5 == 0, np.where(number % 2, "yes", "no"), ""),
    )
    for task in ("viability", "quality", "rare"):
        finish(shards, folder / task, task=task)
    return folder


@pytest.fixture(scope="module")
def strangers():
    random = np.random.default_rng(1)
    return {f"{kind}{n}": odd(kind, random) for kind in ODD for n in range(10)}


def predicted(runs, images, **options):
    options = {"pattern": PATTERN, "out": images.with_suffix(".csv")} | options
    return predict(PredictConfig(runs=runs, images=images, **options)).set_index("embryo")


def test_the_distance_is_mahalanobiss():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.eye(4) + 0.3 * torch.randn(4, 4, generator=generator)
    features = torch.randn(2000, 4, generator=generator) @ mixing + 5
    inverse = np.linalg.inv(np.cov(features.T))
    expected = [mahalanobis(point, features.mean(0), inverse) for point in features[:9]]
    assert Gaussian.fit(features).distance(features[:9]).tolist() == pytest.approx(expected, rel=0.05)


def test_an_embryo_has_no_way_up():
    found = image_statistics(symmetries(torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0))))
    torch.testing.assert_close(found, found[:1].expand_as(found), atol=1e-4, rtol=0)


def test_other_images_get_a_reason_and_no_score_unless_asked(models, strangers, tmp_path, capsys):
    random = np.random.default_rng(2)
    frames = export(tmp_path / "frames", strangers | {f"new{n}": cell(random, n % 2) for n in range(100)})
    table = predicted([models / "viability"], frames)
    withheld = table["reason"] == OUTLIER
    shares = withheld.groupby(table.index.str.rstrip("0123456789")).mean()
    assert shares["new"] <= 0.02 and shares[list(ODD)].min() >= 0.9
    for column in ("score", "rank", "prediction"):
        assert table[column].isna().equals(withheld)
    assert f"{withheld.sum()} without a score: {OUTLIER}" in capsys.readouterr().out

    anyway = predicted([models / "viability"], frames, score_all=True).loc[table.index]
    assert anyway["score"].notna().all() and anyway["reason"].equals(table["reason"])
    assert anyway["score"][~withheld].equals(table["score"][~withheld])


def test_evaluate_scores_all_and_reports_the_share(models, strangers, tmp_path):
    random = np.random.default_rng(3)
    images = {f"new{n}": cell(random, n % 2) for n in range(6)} | dict(list(strangers.items())[:2])
    out = tmp_path / "out"
    results = evaluate(EvaluateConfig(runs=[models / "viability"], data=built(tmp_path, images), out=out))
    assert (results["test"]["embryos"], results["outliers"]) == (8, {"embryos": 2, "share": 0.25})
    assert "2 of 8 embryos (25.0%)" in Page((out / "report.html").read_text()).text


def test_in_a_cascade_only_the_first_stage_withholds(models, strangers, tmp_path):
    random = np.random.default_rng(4)
    images = {f"small{n}": cell(random, 0) for n in range(8)} | {"noise": strangers["noise0"]}
    frames = export(tmp_path / "frames", images)
    assert (predicted([models / "quality"], frames)["reason"] == OUTLIER).sum() > 2
    table = predicted([models / "quality", models / "viability"], frames)
    assert list(table.index[table["score"].isna()]) == ["noise"]


def test_too_few_embryos_set_no_limit_and_that_is_said(models, strangers, tmp_path, capsys):
    assert predicted([models / "rare"], export(tmp_path / "frames", strangers))["score"].notna().all()
    for text in (capsys.readouterr().out, (models / "rare/report.html").read_text()):
        assert "too few training images to set a limit" in text


def test_the_summary_cannot_give_back_a_sample(models):
    """Its axes are far fewer than the samples, and nothing in it has a row for each."""
    summary = load_model(models / "quality/model.safetensors").summary
    assert all(len(tensor) <= 50 // 8 for name, tensor in summary.items() if tensor.ndim > 1)
    assert not any(50 in tensor.shape for tensor in summary.values())


@pytest.mark.parametrize(
    ("options", "scored", "reason"),
    [
        ({}, False, UNTIMED),
        ({"hpi": 90}, False, UNTIMED),
        ({"hpi": 115}, True, ""),
        ({"score_all": True}, True, UNTIMED),
    ],
)
def test_frames_with_no_time_are_not_passed_off_as_the_models(models, tmp_path, options, scored, reason):
    frames = export(tmp_path / "frames", {"one": cell(np.random.default_rng(5), 1)}, ".png")
    row = predicted([models / "viability"], frames, pattern=None, **options).loc["one"]
    assert (pd.notna(row["score"]), row["reason"]) == (scored, reason)


def test_a_model_of_format_1_scores_whatever_it_can_read(strangers, tmp_path, capsys):
    frames = export(tmp_path / "frames", {"noise": strangers["noise0"]}, "_0.png")
    for plane in (-15, 15):
        shutil.copy(frames / "noise_0.png", frames / f"noise_{plane}.png")
    model = Path(__file__).parents[1] / "formats/1/model.safetensors"
    table = predicted([model], frames, pattern="{embryo}_{focal}.png", keep_empty=True)
    assert table["score"].notna().all() and list(table["reason"]) == [""]
    said = capsys.readouterr().out
    assert "is of format 1, so it withholds no score" in said and "not known to be of that time" in said
