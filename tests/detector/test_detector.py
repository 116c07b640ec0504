import json
import os
import signal
from dataclasses import replace

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch

from embryo_dist import PredictConfig, predict, train
from embryo_dist.config.detector import DetectorConfig
from embryo_dist.config.shards import BuildConfig
from embryo_dist.detector import train as detector
from embryo_dist.detector.examples import Example, find_examples
from embryo_dist.detector.finder import load_detector, thumbnail
from embryo_dist.detector.train import detection_loss, train_detector
from embryo_dist.detector.views import make_pipeline, make_view
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.ingest.build import build_shards
from embryo_dist.tables import read_table
from tests.ingest import wells
from tests.training.stepping import tiny


def save(folder, frames, empty=()):
    folder.mkdir()
    for marked in frames:
        cv2.imwrite(folder / marked.name, marked.frame)
    for number, frame in enumerate(empty):
        cv2.imwrite(folder / f"empty{number}.png", frame)
    return folder


@pytest.fixture(scope="module")
def marked():
    return wells.synthetic_frames(20)


@pytest.fixture(scope="module")
def images(tmp_path_factory, marked):
    return save(tmp_path_factory.mktemp("detector") / "images", marked, wells.synthetic_empty_frames(2))


@pytest.fixture(scope="module")
def trained(images):
    return train_detector(DetectorConfig(images=images, out=images.parent / "run", epochs=3))


def check_limits(find, frames, empty):
    found = [find(one.frame) for one in frames]
    errors = [one.error(at) for one, at in zip(frames, found, strict=True)]
    assert np.median(errors) <= 12
    assert max(errors) <= 30
    assert all(at.present for at in found)
    assert not any(find(frame).present for frame in empty)


def test_it_learns_from_the_locator_to_find_other_embryos(trained):
    frames, find = wells.synthetic_frames(20, seed=1), load_detector(trained)
    found = [find(one.frame) for one in frames]
    error = np.median([one.error(at) for one, at in zip(frames, found, strict=True)])
    centre = replace(found[0], x=125, y=125)
    assert error < np.median([one.error(centre) for one in frames]) / 3
    assert all(at.present for at in found)
    assert not any(find(frame).present for frame in wells.synthetic_empty_frames(20, seed=1))
    assert json.loads((trained / "results.json").read_text())["val"]["presence_accuracy"] == 1


def test_a_wide_frame_is_answered_in_its_own_pixels(trained, marked):
    find, wide = load_detector(trained / "model.safetensors"), wells.VARIATIONS["4:3 frame"]
    assert np.median([one.error(find(one.frame)) for one in map(wide, marked)]) < 25


def test_a_build_crops_where_the_detector_says(trained, images, marked, tmp_path):
    shards = build_shards(
        BuildConfig(images=images, out=tmp_path / "shards", group_by="embryo", size=32, detector=trained)
    )
    assert set(shards.samples["embryo"]) == {one.name.removesuffix(".png") for one in marked}
    row, found = shards.samples.set_index("embryo").loc["e0"], load_detector(trained)(marked[0].frame)
    assert (float(row["x"]), float(row["y"])) == pytest.approx((found.x, found.y), abs=0.5)


def test_prediction_crops_with_the_same_detector(trained, images, marked, tmp_path):
    rows = [f"{one.name.removesuffix('.png')},{number % 2}" for number, one in enumerate(marked)]
    (tmp_path / "labels.csv").write_text("\n".join(["embryo,viability", *rows]))
    source = {"images": images, "labels": tmp_path / "labels.csv", "detector": trained}
    build_shards(BuildConfig(**source, out=tmp_path / "shards", group_by="embryo", size=32))
    train(tiny(tmp_path / "shards", tmp_path / "run", unfreeze=0))
    config = PredictConfig(runs=(tmp_path / "run",), out=tmp_path / "scores.csv", **source)
    expected = read_table(tmp_path / "run" / "predictions.csv").set_index("embryo")["score"].astype(float)
    assert list(predict(config).set_index("embryo")["score"][expected.index]) == pytest.approx(
        list(expected), abs=1e-3
    )
    with pytest.raises(UserError, match="give that one with --detector"):
        predict(replace(config, detector=None))


@pytest.mark.slow
def test_it_meets_the_limits_on_real_embryos_that_it_did_not_train_on(real_data, tmp_path):
    frames = wells.marked_frames(real_data)
    taught = [one.name.split("/")[-1].split("_")[0] for one in frames[:14:2]]
    (tmp_path / "images").mkdir()
    for embryo in taught:
        for path in (real_data / "stork/frames").glob(f"{embryo}_*"):
            (tmp_path / "images" / path.name).symlink_to(path)
    config = DetectorConfig(
        images=tmp_path / "images", pattern="{embryo}_{focal}_{*}.jpg", out=tmp_path / "run"
    )
    others = [one for one in frames if not any(embryo in one.name for embryo in taught)]
    empty = [frame for one in others for frame in wells.emptied(one).values()]
    check_limits(load_detector(train_detector(config)), others, empty)


def test_it_resumes_to_the_same_bytes_and_then_is_done(images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(detector, "STEPS_AN_EPOCH", 3)
    config = DetectorConfig(images=images, out=tmp_path / "stopped", epochs=2)
    whole = train_detector(replace(config, out=tmp_path / "whole"))

    def interrupting(*arguments):
        os.kill(os.getpid(), signal.SIGUSR1)
        return detection_loss(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(detector, "detection_loss", interrupting)
        train_detector(config)
    resumed = train_detector(config)
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    train_detector(config)
    said = capsys.readouterr().out
    assert "resuming from step 1" in said
    assert "already done" in said
    with pytest.raises(UserError, match="choose another --out"):
        train_detector(replace(config, seed=1))


def test_boxes_follow_the_pixels_through_augmentation():
    frame = cv2.circle(np.full((480, 480), 40, np.uint8), (290, 200), 70, 200, -1)
    example = Example("e", thumbnail(frame), (290.5 / 480, 200.5 / 480, 140 / 480))
    rng, pipeline = np.random.default_rng(0), make_pipeline()
    views = [make_view(example, pipeline, rng) for _ in range(100)]
    assert 10 < sum(not view.box for view in views) < 40
    assert np.std([view.box for view in views if view.box], axis=0).min() > 0.02
    for view in views:
        smooth = cv2.blur(view.pixels, (3, 3))
        if not view.box:
            assert np.ptp(smooth) < 25
            continue
        rows, columns = np.nonzero(smooth > (int(smooth.max()) + np.median(smooth)) / 2)
        seen = columns.mean() + 0.5, rows.mean() + 0.5, 2 * np.sqrt(len(rows) / np.pi)
        assert np.array(view.box) * 96 == pytest.approx(seen, abs=2)


def test_an_empty_well_has_no_box_to_miss():
    targets = torch.tensor([[0.0, 0, 0, 0], [1, 0.5, 0.5, 0.5]])
    outputs = torch.tensor([[0.0, 0.9, 0.9, 0.9], [0, 0.6, 0.5, 0.5]])
    assert detection_loss(outputs, targets, slice(2)).item() == pytest.approx(np.log(2) + 10 * 0.095 / 2)


def with_table(images, tmp_path, text):
    (tmp_path / "boxes.csv").write_text(text)
    return DetectorConfig(images=images, boxes=tmp_path / "boxes.csv", out=tmp_path / "run")


@pytest.mark.parametrize(
    "text",
    [
        "image,x,y,diameter\ne0.png,100,150,125\nempty0.png,,,\n",
        "Boxes\nFile Name;X;Y;Diameter\n\ne0.png;100,0;150;125\nempty0.png;NA;NA;NA\n",
        "image,xmin,ymin,xmax,ymax\ne0.png,40,85,160,215\nempty0.png\n",
    ],
)
def test_tables_of_boxes(images, tmp_path, text):
    examples = find_examples(with_table(images, tmp_path, text))
    assert [example.box for example in examples] == [(0.4, 0.6, 0.5), None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,x,y\ne0.png,1,2\n", "needs the columns x, y, diameter"),
        ("image,x,y,diameter\nlost.png,100,100,100\n", r"Row 2 .*lost.png \(No such file"),
        ("image,x,y,diameter\ne0.png,0.4,0.6,0.5\n", "Row 2 .* in the frame's pixels"),
        ("image,x,y,diameter\ne0.png,400,100,100\n", "Row 2 .* does not fit its 250 × 250 frame"),
        ("image,x,y,diameter\ne0.png,100,,100\n", "Row 2 .* for y"),
        ("image,x,y,diameter\nempty0.png,,,\n", "no row with a box"),
    ],
)
def test_mistakes_in_a_table_of_boxes(images, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        train_detector(with_table(images, tmp_path, text))
    assert not (tmp_path / "run").exists()


def test_empty_wells_alone_teach_nothing(tmp_path):
    images = save(tmp_path / "images", [], wells.synthetic_empty_frames(2))
    with pytest.raises(UserError, match="sure of no embryo"):
        train_detector(DetectorConfig(images=images, out=tmp_path / "run"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not tensors", "is damaged"),
        (safetensors.torch.save({}, {"format": "1", "card": "{}"}), "is not a detector"),
        (safetensors.torch.save({}, {"detector": "2"}), "format 2: upgrade"),
    ],
    ids=["damaged", "a classifier", "newer"],
)
def test_files_that_are_no_detector(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_detector(tmp_path)
