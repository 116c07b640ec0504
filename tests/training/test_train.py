"""`train` as a user meets it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from sklearn.metrics import roc_auc_score

from embryo_dist import BuildConfig, TrainConfig, UserError, build_shards, train
from embryo_dist.cli import main
from embryo_dist.distributed.world import alone
from embryo_dist.models.features import features
from embryo_dist.models.saved import load_model
from embryo_dist.runs import Run
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import read_table
from embryo_dist.training.plan import plan
from embryo_dist.training.spec import Validation
from embryo_dist.training.train import best_score, epochs
from tests import packing
from tests.training.stepping import command, tiny, under_torchrun


@pytest.fixture(scope="module")
def trained(blob_shards, tmp_path_factory):
    config = tiny(blob_shards, tmp_path_factory.mktemp("trained") / "run", batch_size=None)
    train(config)
    return config


def relabelled(shards, folder, change):
    source = open_shards(shards)
    table = change(source.samples[["embryo", "patient", "split", "viability"]].copy())
    return packing.pack(folder, source.read(table.index.to_numpy()), table.reset_index(drop=True))


def test_a_run_learns_and_leaves_its_files(trained):
    run = Run(trained.out)
    assert run.results()["test"]["auc"] > 0.95
    assert read_table(run.predictions_file)["split"].value_counts().to_dict() == {"val": 24, "test": 24}
    assert all(line["views_per_second"] > 0 for line in run.metrics())
    assert run.metrics()[0]["negatives"] == 15
    assert not any(patient.startswith("test") for patient in run.patients())
    assert b"train0" not in run.model_file.read_bytes()
    assert not run.checkpoints.exists()


def test_the_saved_config_repeats_the_run(trained, tmp_path, capsys):
    assert main(["train", "--config", str(trained.out / "config.yaml"), "--out", str(tmp_path)]) == 0
    assert "positive class: viable" in capsys.readouterr().out
    assert Run(tmp_path).predictions_file.read_bytes() == Run(trained.out).predictions_file.read_bytes()


def test_a_finished_run_is_left_alone_and_another_is_refused(trained, tmp_path, capsys):
    assert train(trained) == Run(trained.out).results()
    assert "already done" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"--temperature 0\.1, not 0\.2"):
        train(replace(trained, temperature=0.2))
    with pytest.raises(UserError, match="other shards"):
        train(replace(trained, data=packing.blobs(tmp_path, (40, 24, 24))))


@pytest.mark.parametrize("name", ["patients.csv", "config.yaml", "results.json"])
def test_a_users_own_file_is_never_written_over(name, blob_shards, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists, and `train` did not make it"):
        train(tiny(blob_shards, tmp_path))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_with_no_network_the_weights_are_asked_for_as_a_file(blob_shards, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"save it as resnet50\.tv_in1k\.safetensors"):
        plan(tiny(blob_shards, tmp_path / "run", backbone=None))


def test_a_run_is_refused_once_its_ancestor_has_other_patients(trained, tmp_path):
    config = replace(trained, init=shutil.copytree(trained.out, tmp_path / "ancestor"), out=tmp_path / "run")
    next(epochs(config))
    plan(config)
    with Run(config.init).patients_file.open("a") as file:
        file.write("another,train\n")
    with pytest.raises(UserError, match="other patients"):
        plan(config)


def test_the_first_stage_stops_early_and_never_opens_the_test_split(blob_shards, tmp_path, monkeypatch):
    read = Shards.read

    def blind(shards, rows, out=None):
        assert "test" not in set(shards.samples["split"].iloc[rows])
        return read(shards, rows, out)

    monkeypatch.setattr(Shards, "read", blind)
    lines = list(epochs(tiny(blob_shards, tmp_path, epochs=30, patience=2, stream="always")))
    scores = [line["val_auc"] for line in lines]
    assert len(scores) == np.argmax(scores) + 3 < 30
    assert best_score(Run(tmp_path)) == max(scores)


def test_nothing_in_the_test_split_changes_the_model(trained, blob_shards, tmp_path):
    source = open_shards(blob_shards)
    table = source.samples[["embryo", "patient", "split", "viability"]].copy()
    pixels, test = source.read(table.index.to_numpy()), (table["split"] == "test").to_numpy()
    pixels[test], table.loc[test, "viability"] = 255 - pixels[test], np.roll(table["viability"][test], 1)
    train(replace(trained, data=packing.pack(tmp_path / "shards", pixels, table), out=tmp_path / "run"))
    found, expected = (load_model(Run(out).model_file) for out in (tmp_path / "run", trained.out))
    assert found.card == expected.card and found.card.targets[0].calibrated
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_best_epoch_is_the_one_that_is_saved(blob_shards, tmp_path, monkeypatch):
    train(tiny(blob_shards, tmp_path / "one", epochs=1))
    falling = iter([0.9, 0.8, 0.7])
    monkeypatch.setattr("embryo_dist.training.setup.validate", lambda *_: Validation(next(falling), {}))
    train(tiny(blob_shards, tmp_path / "three", epochs=3))
    one, three = (load_model(tmp_path / name / "model.safetensors").state_dict() for name in ("one", "three"))
    torch.testing.assert_close(three, one, rtol=0, atol=0)


def test_transfer_leaves_frozen_blocks_bit_identical(trained, tmp_path):
    train(replace(trained, out=tmp_path, method="ce", init=trained.out, backbone=None, unfreeze=2))
    before, after = (
        load_model(Run(out).model_file).encoder.net.state_dict() for out in (trained.out, tmp_path)
    )
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"2", "3"}
    rates = [line["lr"] for line in Run(tmp_path).metrics() if "lr" in line]
    assert rates == pytest.approx([0.75e-5, 0.067e-5], rel=0.01)


def test_transfer_is_refused_onto_patients_that_the_ancestor_saw(trained, blob_shards, tmp_path):
    swapped = {"train": "test", "test": "train", "val": "val"}
    shards = relabelled(
        blob_shards, tmp_path / "shards", lambda table: table.assign(split=table["split"].map(swapped))
    )
    config = tiny(shards, tmp_path / "run", init=trained.out)
    with pytest.raises(UserError, match="already seen 12 of the 12 patients"):
        plan(config)
    with pytest.raises(UserError, match="already seen 12 of the 12 patients"):
        plan(replace(config, unrelated_ids=True))  # The images say otherwise.


@pytest.mark.parametrize("classes", [("a", "c"), ("x", "z")])
def test_a_stored_run_keeps_its_positive_class(classes, tmp_path):
    config = tiny(packing.blobs(tmp_path / "shards", (8, 0, 0), classes=classes), tmp_path / "run", epochs=1)
    list(epochs(replace(config, positive=classes[1])))
    assert train(config)["positive"] == classes[1]


def test_simclr_needs_no_labels_and_starts_other_runs(blob_shards, tmp_path):
    shards = relabelled(blob_shards, tmp_path / "shards", lambda table: table.drop(columns="viability"))
    assert train(tiny(shards, tmp_path / "simclr", method="simclr")) == {}
    assert all(patient.startswith("train") for patient in Run(tmp_path / "simclr").patients())
    assert (
        train(tiny(blob_shards, tmp_path / "run", init=tmp_path / "simclr", unfreeze=0))["test"]["auc"] > 0.9
    )


def test_three_classes_and_five_planes(tmp_path):
    shards = packing.blobs(tmp_path / "shards", (48, 30, 24), channels=5, classes=("poor", "fair", "good"))
    assert train(tiny(shards, tmp_path / "run"))["test"]["accuracy"] > 0.8
    assert load_model(tmp_path / "run" / "model.safetensors").card.targets[0].classes == (
        "fair",
        "poor",
        "good",
    )


@pytest.mark.parametrize("method", ["supcon", "ce"])
def test_a_rare_class_is_still_found(method, tmp_path):
    def thinned(table):
        return table[
            (table["viability"] == "nonviable") | (table.index % 20 == 1) | (table["split"] == "test")
        ]

    shards = relabelled(packing.blobs(tmp_path / "all", (120, 20, 24), size=16), tmp_path / "shards", thinned)
    figures = train(tiny(shards, tmp_path / "run", method=method))["test"]
    assert min(figures["sensitivity"], figures["specificity"]) > 0.7


def test_each_time_gives_a_model_of_its_own(blob_shards, tmp_path):
    shards = relabelled(
        blob_shards, tmp_path / "shards", lambda t: t.assign(hpi=np.where(t.index % 4 < 2, 90, 115))
    )
    day4, day5 = (plan(tiny(shards, tmp_path / "run", hpi=hpi)) for hpi in (90, None))
    assert (day4.card.hpi, day5.card.hpi) == (90, 115)
    assert len(day4.rows) == len(day5.rows) == 24 and not set(day4.rows) & set(day5.rows)


def test_the_clustering_head_does_not_start_collapsed(blob_shards, tmp_path):
    list(epochs(tiny(blob_shards, tmp_path, head="kmeans", epochs=1, batch_size=48)))
    assert Run(tmp_path).metrics()[0]["spread"] > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "viabilty"}, "did you mean viability"),
        ({"backbone": "resnett18"}, "did you mean resnet18"),
        ({"backbone": "missing.safetensors"}, "named after its timm model"),
        ({"unfreeze": 5}, "has 4 blocks"),
        ({"backbone": "hrnet_w18_small"}, "does not say where the blocks of hrnet_w18_small end"),
        ({"backbone": "inception_v3"}, "does not run on 32 px images .*--size 299"),
        ({"hpi": 90}, "no times"),
        ({"positive": "good"}, "not a class"),
        ({"init": "nowhere"}, "holds no model.safetensors"),
        ({"optimizer": "sgd", "lr": 1e30}, "loss is not finite at step"),
    ],
)
def test_a_mistake_gets_one_sentence(options, message, blob_shards, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tiny(blob_shards, tmp_path, **options))


def test_a_task_with_one_class_is_refused(blob_shards, tmp_path):
    shards = relabelled(blob_shards, tmp_path / "shards", lambda table: table.assign(viability="viable"))
    with pytest.raises(UserError, match="only the class viable"):
        train(tiny(shards, tmp_path / "run"))


def test_weights_can_come_from_a_local_file(blob_shards, tmp_path):
    network, file = timm.create_model("test_resnet"), tmp_path / "test_resnet.safetensors"
    safetensors.torch.save_file(network.state_dict(), file)
    train(tiny(blob_shards, tmp_path / "run", backbone=str(file), unfreeze=0))
    file.unlink()
    loaded = load_model(tmp_path / "run" / "model.safetensors").encoder.net
    assert torch.equal(next(loaded.parameters()), next(network.parameters()))


def test_three_ranks_score_each_sample_once_though_there_are_fewer(tmp_path):
    shards = packing.blobs(tmp_path / "shards", (7, 2, 5), size=16)
    train(tiny(shards, tmp_path / "run", devices=3, batch_size=None))
    run, source = Run(tmp_path / "run"), open_shards(shards)
    model, predictions = load_model(run.model_file), read_table(run.predictions_file)
    assert list(predictions["embryo"]) == [f"e{number}" for number in range(7, 14)]
    alone_scores = model.classifier(
        features(model.encoder, source.read, np.arange(7, 14), alone(), symmetric=True)
    )
    assert list(predictions["score"].astype(float)) == pytest.approx(
        alone_scores.softmax(1)[:, 1].tolist(), abs=1e-4
    )
    assert run.config().batch_size == 7


def test_it_runs_under_torchrun(trained, tmp_path):
    config = replace(trained, out=tmp_path / "run", batch_size=16)
    done = subprocess.run(under_torchrun(config), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("positive class: viable") == 1
    first_losses = [Run(out).metrics()[0]["loss"] for out in (config.out, trained.out)]
    assert first_losses[0] == pytest.approx(first_losses[1], abs=1e-2)


def test_training_imports_only_what_it_uses(blob_shards, tmp_path):
    script = (
        "import json, sys; from embryo_dist.cli import main; assert main(sys.argv[1:]) == 0;"
        "print(json.dumps(list({'ray', 'wandb', 'deepspeed', 'albumentations'} & set(sys.modules))))"
    )
    arguments = command(tiny(blob_shards, tmp_path / "run", epochs=1))[3:]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout.splitlines()[-1]) == []
    assert done.stderr == "" and "\x1b" not in done.stdout


@pytest.mark.slow
def test_real_frames_train_the_default_encoder_on_two_ranks(real_data, tmp_path):
    stork = real_data / "stork"
    source = {
        "images": stork / "frames",
        "labels": stork / "labels.csv",
        "pattern": "{embryo}_{focal}_{*}.jpg",
    }
    build_shards(BuildConfig(**source, group_by="embryo", out=tmp_path / "shards"))
    results = train(
        TrainConfig(data=tmp_path / "shards", task="quality", devices=2, epochs=3, out=tmp_path / "run")
    )
    tested = read_table(Run(tmp_path / "run").predictions_file).query("split == 'test'")
    assert results["test"]["auc"] == roc_auc_score(tested["label"] == "good", tested["score"].astype(float))
    assert Run(tmp_path / "run").config().positive == "good"
