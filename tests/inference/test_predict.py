import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from embryo_dist import BuildConfig, EvaluateConfig, PredictConfig, UserError, build_shards, evaluate, predict
from embryo_dist.cli import main
from embryo_dist.inference.ensemble import combine, meaning, stages
from embryo_dist.models.saved import load_model, save_model
from embryo_dist.tables import read_table
from tests.evaluation.finishing import finish
from tests.evaluation.simulating import card

PATTERN = "{embryo}_{hpi}_{focal}.png"
NAMES = ["=1+1", "<b>x", *(f"e{n}" for n in range(22))]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Synthetic frames of a grainy disc in a flat well, their labels, and three runs on their shards."""
    folder, random = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    (folder / "frames").mkdir()
    y, x = np.mgrid[:200, :200]
    for number, name in enumerate([*NAMES, "empty", "broken"]):
        distance = np.hypot(*(axis - random.integers(85, 115) for axis in (x, y)))
        grain = np.kron(random.normal(0, 35, (50, 50)), np.ones((4, 4)))
        embryo = np.where(distance < 34 + 8 * (number % 2), grain, -60 * (distance < 38 + 8 * (number % 2)))
        for hpi, focal in [(hpi, focal) for hpi in (90, 115) for focal in (-15, 0, 15)]:
            frame = 140 + (name != "empty") * embryo * (hpi + focal) / 130 + random.normal(0, 1, x.shape)
            Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(
                folder / f"frames/{name}_{hpi}_{focal}.png"
            )
    (folder / "frames/broken_115_0.png").write_bytes(b"not an image")
    number = np.arange(26)
    pd.DataFrame({
        "embryo": [*NAMES, "empty", "broken"],
        "patient": number // 4,
        "cycle": number // 2 % 2,
        "split": np.where(number < 12, "test", np.where(number < 16, "val", "train")),
        "viability": np.array(["nonviable", "viable"])[number % 2],
        "quality": np.array(["low", "high"])[number // 2 % 2],
    }).to_csv(folder / "labels.csv", index=False)  # fmt: skip
    source = {"images": folder / "frames", "pattern": PATTERN, "labels": folder / "labels.csv"}
    build_shards(BuildConfig(**source, out=folder / "shards", size=16))
    for name, options in {"day5": {}, "day4": {"hpi": 90}, "quality": {"task": "quality"}}.items():
        finish(folder / "shards", folder / name, **options)
    return folder


def predicted(study, out, *runs, **options):
    source = {"images": study / "frames", "pattern": PATTERN, "labels": study / "labels.csv"}
    config = PredictConfig(runs=[study / run for run in runs], out=out / "scores.csv", **source | options)
    return predict(config).set_index("embryo")


def saved(run):
    return read_table(run / "predictions.csv").set_index("embryo")["score"].astype(float).sort_index()


@pytest.mark.parametrize("run", ["day4", "day5"])
def test_raw_frames_get_the_scores_of_the_run(study, run, tmp_path):
    expected = saved(study / run)
    assert len(expected) == 16
    assert expected.std() > 0.05
    found = predicted(study, tmp_path, run)["score"]
    assert found[expected.index].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)


def test_real_frames_get_the_scores_of_the_run(real_data, tmp_path):
    source = {"images": real_data / "stork/frames", "pattern": "{embryo}_{focal}_{*}.jpg"}
    labels = real_data / "stork/labels.csv"
    build_shards(BuildConfig(**source, labels=labels, group_by="embryo", size=32, out=tmp_path / "s"))
    run = finish(tmp_path / "s", tmp_path / "r", task="quality")
    found = predict(PredictConfig(runs=[run.folder], **source, out=tmp_path / "scores.csv")).set_index(
        "embryo"
    )
    expected = saved(run.folder)
    assert found["score"][expected.index].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)
    assert sorted(found["rank"]) == list(range(1, 15))


def test_a_runs_own_frames_are_known_under_other_ids_and_crops(study, tmp_path):
    labels = pd.read_csv(study / "labels.csv")
    source = {"images": study / "frames", "pattern": PATTERN, "size": 16, "hpi": 115, "crop_size": 100}

    def evaluated(name, splits):
        table = labels.assign(split=splits, patient=[f"x{n}" for n in labels.index])
        table.to_csv(file := tmp_path / f"{name}.csv", index=False)
        build_shards(BuildConfig(**source, labels=file, out=tmp_path / name))
        return evaluate(EvaluateConfig(runs=[study / "day5"], data=tmp_path / name, split="test"))

    results = evaluated("same", labels["split"])
    assert results["test"]["embryos"] == 12
    assert "made with window 0.5" in results["notes"][1]
    with pytest.raises(UserError, match="already seen 8 of the 8 patients"):
        evaluated("swapped", labels["split"].replace({"train": "test", "test": "train"}))


def test_cycles_are_ranked_and_unusable_wells_get_a_reason(study, tmp_path, capsys):
    table = predicted(study, tmp_path, "day5", gradcam=tmp_path / "maps")
    unusable = table.loc[["empty", "broken"]]
    assert unusable[["score", "rank", "prediction"]].isna().all(axis=None)
    assert unusable["reason"].nunique() == 2
    assert (unusable["reason"] != "").all()
    for _, cycle in table.loc[NAMES].groupby(["patient", "cycle"]):
        assert list(cycle.sort_values("score", ascending=False)["rank"]) == [1, 2]
    assert len(list((tmp_path / "maps").iterdir())) == len(NAMES)
    assert Image.open(tmp_path / "maps/%3Cb%3Ex.png").size == (32, 16)
    assert "\n'=1+1," in (tmp_path / "scores.csv").read_text()
    said = capsys.readouterr().out
    assert "broken" not in said
    assert "the probability that viability is viable (not nonviable). Rank 1 has the highest score." in said


def test_a_bare_model_file_is_enough(study, tmp_path):
    model = shutil.copy(study / "day5/model.safetensors", tmp_path / "shared.safetensors")
    source = ["--images", str(study / "frames"), "--pattern", PATTERN]
    assert main(["predict", str(model), *source, "--out", str(tmp_path / "scores.csv")]) == 0
    table = read_table(tmp_path / "scores.csv").set_index("embryo")
    assert list(table) == ["rank", "score", "prediction", "reason"]
    assert float(table["score"]["=1+1"]) == pytest.approx(saved(study / "day5")["=1+1"], abs=1e-4)


def test_an_ensemble_of_two_days_in_a_cascade(study, tmp_path):
    day4, day5, quality = (saved(study / run) for run in ("day4", "day5", "quality"))
    table = predicted(study, tmp_path, "quality", "day4", "day5")
    assert table.loc["broken"].filter(like="score").isna().all()  # Its day 4 alone is readable.
    table = table.loc[day4.index]
    viable = (day4 + day5) / 2
    assert np.allclose(table["viability_score"], viable, atol=1e-4)
    assert np.allclose(table["viability_spread"], abs(day4 - day5) / 2**0.5, atol=1e-4)
    assert np.allclose(table["score"], viable * quality, atol=1e-4)
    expected = np.where(viable < 0.5, "nonviable", np.where(quality < 0.5, "low", "high"))
    assert list(table["prediction"]) == list(expected)


def test_a_folder_of_empty_wells(study, tmp_path):
    (tmp_path / "frames").mkdir()
    for path in (study / "frames").glob("empty_*"):
        shutil.copy(path, tmp_path / "frames")
    table = predicted(study, tmp_path, "day5", "quality", images=tmp_path / "frames", labels=None)
    assert list(table.index) == ["empty"]
    assert table["score"].isna().all()


def test_a_pattern_that_reads_nothing_is_an_error(study, tmp_path):
    (tmp_path / "scores.csv").write_text(earlier := "embryo,rank,score,reason\nold,1,0.5,\n")
    with pytest.raises(UserError, match=r"No embryo could be read \(missing focal plane.*--pattern"):
        predicted(study, tmp_path, "day5", pattern=None, labels=None)
    assert (tmp_path / "scores.csv").read_text() == earlier


def test_scores_replace_earlier_scores_and_no_other_table(study, tmp_path):
    for out in ("labels.csv", "day4/predictions.csv", "shards/samples.csv"):
        with pytest.raises(UserError, match="`predict` did not make it"):
            predict(PredictConfig(runs=[study / "day5"], images=study / "frames", out=study / out))
    for _ in range(2):
        table = predicted(study, tmp_path, "day5", "day4", "quality", gradcam=tmp_path / "maps")
    with pytest.raises(UserError, match="would write over it"):
        predicted(study, tmp_path, "day5", labels=tmp_path / "scores.csv")
    table.assign(transferred="yes").to_csv(tmp_path / "scores.csv")
    with pytest.raises(UserError, match="`predict` did not make it"):
        predicted(study, tmp_path, "day5")


def test_pictures_go_neither_among_the_frames_nor_over_other_images(study, tmp_path):
    (tmp_path / "link").symlink_to(study / "frames")
    for folder in (study / "frames", study / "frames/maps", tmp_path / "link/maps"):
        with pytest.raises(UserError, match="writes nothing there: choose another --gradcam"):
            predicted(study, tmp_path, "day5", gradcam=folder)
    assert not (study / "frames/maps").exists()
    shutil.copy(study / "frames/e0_115_0.png", tmp_path / "e0.png")
    with pytest.raises(UserError, match=r"e0\.png exists, and `predict` did not make it"):
        predicted(study, tmp_path, "day5", gradcam=tmp_path)


@pytest.mark.slow
def test_predict_imports_nothing_that_only_reports_need():
    check = "import sys, embryo_dist; embryo_dist.predict; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True)
    assert not {"scipy.special", "scipy.optimize", "sklearn", "matplotlib"} & set(modules.stdout.split())


def test_a_model_whose_score_is_of_a_worse_class_says_so():
    said = meaning([card(3, name="grade")])
    assert "that grade is c (not a or b)" in said and "but the best class is a" in said


def test_an_ensemble_of_three_classes_predicts_by_its_mean_shares():
    cards = [card(3, prevalence=(0.8, 0.1, 0.1)), card(3, prevalence=(0.6, 0.1, 0.3))]
    table = combine(cards, [[np.array([[0.7, 0.2, 0.1]])], [np.array([[0.5, 0.2, 0.3]])]])
    assert table.iloc[0].to_dict() == pytest.approx(
        {"score": 0.2, "prediction": "b", "p_a": 0.6, "p_b": 0.2, "p_c": 0.2, "spread": 0.02**0.5}
    )


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ([card(), replace(card(), targets=())], "trained without labels"),
        ([card(), card(("yes", "no"))], "differ in their classes"),
        ([card(name=task) for task in "abc"], "two for a cascade"),
        ([card(), card(("viable", "nonviable"), name="viability")], "favourable one"),
        ([card(("kid+", "kid-"), name="kid"), card()], "favourable one"),
    ],
)
def test_runs_that_do_not_combine_are_refused(cards, message):
    with pytest.raises(UserError, match=message):
        stages(cards)


@pytest.mark.slow
def test_pixels_are_not_kept(finished, tmp_path):
    model = load_model(finished[0].model_file)
    stored = replace(model.card.preprocessing, size=64, colour=True)
    model.card = replace(model.card, preprocessing=stored)
    save_model(model, tmp_path / "model.safetensors")

    def peak(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            Image.new("RGB", (64, 64), (number % 256, 90, 30)).save(folder / f"{number}.png")
        tracemalloc.start()
        predict(
            PredictConfig(
                runs=[tmp_path / "model.safetensors"], images=folder, out=tmp_path / "s.csv", workers=1
            )
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # Imports and caches.
    assert (peak(300) - peak(60)) / 240 < 64 * 64 * 3 / 4
