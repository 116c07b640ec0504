"""Whole runs of each kind of target, on a synthetic clinic."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy.special import expit

from embryo_dist import StudyConfig, SweepConfig, cli, load_model, sweep, train
from embryo_dist.config.schema import to_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.distributed.world import alone
from embryo_dist.runs import Run
from embryo_dist.tracking.shared import final_metrics, shared_options
from embryo_dist.training.plan import plan
from embryo_dist.tune.study import check_study
from tests import packing
from tests.ingest import exports
from tests.targets.tables import clinic
from tests.training.stepping import default_dtype, on_ranks, take_steps, tiny
from tests.training.test_resume import abandon_after, assert_same_run
from tests.tune.test_study import one_by_one

EVERYTHING = {
    "task": ("sacs", "gardner", "diameter", "implanted"),
    "transfer": "transfer",
    "numeric": "diameter",
    "covariates": "age",
}
KINDS = {
    "grades": {"task": "Grade"},
    "classes": {"task": "gardner", "positive": "4AA"},
    "two grades": {"task": "grade", "where": "grade=a,b"},
    "order": {"order": "grade=C,B,A"},
    "number": {"numeric": "Diameter"},
    "gardner": {"task": "gardner"},
    "one part": {"task": "ICM", "positive": "A"},
    "unknown": {"task": "implanted", "covariates": ("Age", "gardner")},
    "unknown as a class": {"task": "implanted", "positive": "Yes"},
    "transfer": {"task": "sacs", "transfer": "Transfer"},
    "everything": EVERYTHING,
    "fold": {"task": ("grade", "implanted"), "folds": 3, "fold": 1, "nested": True},
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return packing.pack(tmp_path_factory.mktemp("clinic"), *clinic())


@pytest.mark.parametrize("kind", KINDS)
def test_a_planned_config_plans_the_same_again(kind, shards, tmp_path):
    first = plan(tiny(shards, tmp_path / "run", **KINDS[kind]))
    second = plan(TrainConfig(**yaml.safe_load(to_yaml(first.config))))
    assert (second.config, second.card, second.notes) == (first.config, first.card, first.notes)
    assert second.shards.samples.equals(first.shards.samples)


def test_two_ranks_equal_one(shards, tmp_path):
    configs = {
        method: tiny(shards, tmp_path / method, method=method, optimizer="sgd", batch_size=7, **EVERYTHING)
        for method in ("supcon", "ce")
    }
    shared = on_ranks({name: (each, 1, torch.float64) for name, each in configs.items()}, 2, tmp_path / "two")
    for name, config in configs.items():
        with default_dtype(torch.float64):
            single = take_steps(config, alone(), 1)
        assert any(gradient.abs().max() > 1e-4 for gradient in single["moments"].values())
        for outcome in shared[name]:
            torch.testing.assert_close(outcome, single, rtol=1e-8, atol=1e-9)


@pytest.fixture(scope="module")
def everything(shards, tmp_path_factory):
    config = tiny(
        shards, tmp_path_factory.mktemp("everything"), batch_size=32, checkpoint_every=2, **EVERYTHING
    )
    train(config)
    return config


def test_a_run_of_every_kind_resumes(everything, tmp_path):
    config = replace(everything, out=tmp_path / "run")
    abandon_after(config, 1)
    train(Run(config.out).config())
    assert_same_run(config, everything)
    assert Run(config.out).results()["tasks"] == Run(everything.out).results()["tasks"]


def test_the_test_split_changes_nothing_in_the_model(everything, tmp_path):
    pixels, samples = clinic()
    test, (other_pixels, others) = (samples["split"] == "test").to_numpy(), clinic(seed=1)
    pixels[test], samples[test] = other_pixels[test], others[test].assign(age="99", diameter="1e9")
    config = replace(
        everything, data=packing.pack(tmp_path / "shards", pixels, samples), out=tmp_path / "run"
    )
    train(config)
    assert_same_run(config, everything)
    assert load_model(config.out).card == load_model(everything.out).card


def test_nothing_of_a_patient_is_in_the_model_or_what_is_shared(everything):
    run = Run(everything.out)
    shared = json.dumps([shared_options(replace(run.config(), where="patient=patient7")), final_metrics(run)])
    text = run.model_file.read_bytes() + shared.encode() + run.metrics_file.read_bytes()
    assert b"test/sacs_auc" in text and b"diameter" in text
    assert not any(f"{kind}{digit}".encode() in text for kind in ("patient", "embryo") for digit in range(10))


@pytest.mark.parametrize("method", ["supcon", "ce"])
def test_training_puts_a_nearer_to_b_than_to_c(method, tmp_path):
    """The images do not show the order: each grade has stripes of its own. Two orders swap B and C."""
    random, kind = np.random.default_rng(0), np.arange(48) % 3
    y, x = np.mgrid[:16, :16]
    patterns = np.stack([(x + y) % 2, x % 4 // 2 ^ y % 4 // 2, x // 4 % 2 ^ y // 4 % 2])
    pixels = (70 + 100 * patterns[kind] + random.normal(0, 10, (48, 16, 16))).astype(np.uint8)[..., None]
    ids = [f"e{n}" for n in range(48)]
    samples = pd.DataFrame(
        {"embryo": ids, "patient": ids, "split": "train", "grade": np.array(list("abc"))[kind]}
    )
    shards = packing.pack(tmp_path / "shards", pixels, samples)
    for order, (near, far) in {"a,b,c": (1, 2), "a,c,b": (2, 1)}.items():
        train(tiny(shards, tmp_path / order, method=method, order=f"grade={order}", batch_size=12, epochs=10))
        with torch.no_grad():
            features = load_model(tmp_path / order).encoder(torch.from_numpy(pixels).movedim(3, 1) / 255)
        centres = torch.stack([features[kind == each].mean(0) for each in range(3)])
        distances = torch.cdist(centres, centres)[0]
        assert distances[near] < distances[far]


@pytest.mark.parametrize(
    ("options", "validation"),
    [
        ({"unfreeze": 0}, 200),
        pytest.param({"method": "ce", "epochs": 40}, 16, marks=pytest.mark.slow),
        pytest.param({"method": "ce", "epochs": 40, "patience": 40}, 200, marks=pytest.mark.slow),
    ],
)
def test_both_beat_age_alone_and_images_alone(options, validation, tmp_path):
    random, counts = np.random.default_rng(0), (300, validation, 800)
    quality, age = random.normal(size=(2, sum(counts)))
    pixels = 128 + 25 * quality[:, None, None, None] + random.normal(0, 15, (sum(counts), 16, 16, 1))
    ids = [f"e{n}" for n in range(sum(counts))]
    samples = pd.DataFrame({
        "embryo": ids,
        "patient": ids,
        "split": np.repeat(["train", "val", "test"], counts),
        "age": (35 + 4 * age).round().astype(str),
        "birth": np.where(random.random(len(age)) < expit(1.3 * quality - 1.1 * age - 0.5), "yes", "no"),
    })  # fmt: skip
    shards = packing.pack(tmp_path / "shards", pixels.clip(0, 255).astype(np.uint8), samples)
    config = tiny(shards, tmp_path / "run", task="birth", covariates="age", batch_size=30, **options)
    found = train(config)["test"]["ablations"]
    print(found)
    gains = found["differences"]["intervals"]
    assert gains["both_minus_images"][0] > 0 and gains["both_minus_covariates"][0] > 0


def test_a_clinics_table_goes_through_the_command_line(tmp_path, capfd):
    pixels, samples = clinic((60, 10, 20))
    for name, image in zip(samples["embryo"], pixels, strict=True):
        exports.save(tmp_path / f"images/{name}.png", image[..., 0].repeat(2, 0).repeat(2, 1))
    samples["grade"] = "Grade " + samples["grade"].str.upper().mask(samples.index == 89, "A+")
    samples["gardner"] = samples["gardner"].str.upper().mask(samples.index % 9 == 0, "Morula")
    samples["diameter"] = samples["diameter"].str.replace(".", ",").mask(samples["split"] == "val", "n/a")
    samples["sacs"] = (samples["sacs"].astype(int) * 50).astype(str) + "%"
    samples.to_csv(tmp_path / "labels.csv", sep=";", index=False)
    build = f"shards build --images {tmp_path}/images --labels {tmp_path}/labels.csv --crop none --size 16"
    assert cli.main(f"{build} --out {tmp_path}/shards".split()) == 0

    frozen = (
        f"train --data {tmp_path}/shards --out {tmp_path}/run --backbone cbr-tiny --wandb disabled --epochs 1"
    )
    assert cli.main(f"{frozen} --task diameter".split()) == 1 and not (tmp_path / "run").exists()
    assert capfd.readouterr().err.endswith("different numbers: to estimate it, add --numeric diameter.\n")
    tasks = (
        "--task sacs grade gardner diameter implanted --transfer transfer --numeric diameter --covariates age"
    )
    assert cli.main(f"{frozen} {tasks}".split()) == 0
    said = "".join(capfd.readouterr())
    for sentence in (
        "Column sacs is read as the share of a transfer's embryos that implanted.",
        "Column gardner is no Gardner grade for 10 embryos, such as morula: read as blank.",
        "Column implanted is unknown for 13 embryos: read as blank.",
    ):
        assert sentence in said and sentence in Run(tmp_path / "run").results()["notes"]
    assert "covariates: age (a number)" in said and "grade a = 2, grade a+ = 3" in said
    assert Run(tmp_path / "run").results()["tasks"]["diameter"]["test"]["concordance"] > 0.7
    assert cli.main(f"evaluate {tmp_path}/run --where sacs=0%,50% --out {tmp_path}/again".split()) == 0


def test_a_frozen_fold_calibrates_on_none_that_its_ancestor_trained_on(shards, tmp_path):
    """A threshold is the share of positives among those that calibrate."""
    pixels, samples = clinic()
    seen = packing.pack(tmp_path / "seen", pixels[:40], samples[:40])
    train(tiny(seen, tmp_path / "ancestor", task="implanted", unfreeze=0))
    options = {"task": "implanted", "folds": 3, "nested": True, "unfreeze": 0, "init": tmp_path / "ancestor"}
    job = plan(tiny(shards, tmp_path / "fold", **options))
    train(job.config)
    trained = job.task.samples(job.rows)
    positive, known = trained["implanted"] == "yes", trained["embryo"].isin(samples["embryo"][:40])
    threshold = load_model(job.config.out).card.targets[0].threshold
    assert threshold == pytest.approx(positive[~known].mean()) and threshold != pytest.approx(positive.mean())


def test_a_sweep_ranks_trials_on_transfers(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "embryo_dist.tune.sweep.run_trials", lambda pool, trials, *_: one_by_one(pool, trials, 0)
    )
    options = KINDS["transfer"] | {"backbone": "cbr-tiny", "epochs": 1, "batch_size": 32, "wandb": "disabled"}
    space = {"space": {"temperature": [0.1, 0.5]}, "search": "grid"}
    assert sweep(SweepConfig(data=shards, out=tmp_path / "out", **options, **space))["score"].min() > 0.55


@pytest.mark.parametrize(("task", "best"), [("grade", "a"), ("gardner", "4aa")])
def test_a_study_that_began_on_classes_carries_on_with_them(task, best, shards, tmp_path):
    """Releases before 0.4.0 stored the best grade as `positive`. One run has begun, and two have not."""
    runs = {"begun": {}, "waiting": {"temperature": 0.5}, "ordered": {"task": None, "order": "grade=a,b,c"}}
    options = {"backbone": "cbr-tiny", "epochs": 2, "batch_size": 48, "wandb": "disabled"}
    config = StudyConfig(
        tables={"Both": {"by": ["temperature"], "runs": ["begun", "waiting"]}},
        data=shards,
        out=tmp_path / "out",
        runs={name: {"task": task} | each for name, each in runs.items()},
        seeds=1,
        **options,
    )
    assert {job.card.targets[0].kind for job in check_study(config)} == {"ordinal"}
    begun = tiny(shards, tmp_path / "out/runs/begun/seed-0", task=task, positive=best, **options)
    abandon_after(replace(begun, checkpoint_every=1), 1)
    assert plan(replace(begun, positive=None)).card.targets[0].positive == best
    assert [job.card.targets[0].positive for job in check_study(config)] == [best, best, None]


TOY_TARGET = '''
"""A number that is never negative."""

from embryo_dist.config.schema import record
from embryo_dist.targets.numeric import Numeric


@record
class Toy(Numeric):
    kind: str = "toy"

    def activate(self, logits):
        return logits.clamp(min=0)


TARGET = Toy
'''
TOY_METHOD = '''
"""Give each level of the first target a place on a circle."""

import torch
from torch import nn

from embryo_dist.methods.method import Method


class Toy(Method):
    epochs = 3

    def head(self, width, features):
        return nn.Linear(width, 2)

    def loss(self, outputs, labels, mine):
        angles = labels[mine, :1] / 3
        return (outputs[mine] - torch.cat([angles.cos(), angles.sin()], 1)).square().sum() / len(labels)


METHOD = Toy
'''


def test_a_target_or_a_method_is_one_file_and_the_lines_that_list_it(tmp_path):
    package = exports.copy_of_package(tmp_path)
    exports.save(package / "targets/toy.py", TOY_TARGET)
    rule = "    from embryo_dist.targets.toy import Toy\n    if name == 'depth': return Toy(name=name)\n"
    exports.edit(package / "targets/choosing.py", "    if first and", rule + "    if first and")
    exports.save(package / "methods/toy.py", TOY_METHOD)
    exports.edit(package / "config/training.py", 'Literal["supcon",', 'Literal["toy", "supcon",')

    pixels, samples = clinic()
    depth = (pd.to_numeric(samples["diameter"]) - 160).clip(lower=0)
    packing.pack(
        tmp_path / "shards", pixels, samples.assign(depth=depth.map("{:g}".format).replace("nan", ""))
    )
    flags = "--data shards --out run --task depth --method toy --backbone cbr-tiny --wandb disabled"
    subprocess.run([sys.executable, "-m", "embryo_dist", "train", *flags.split()], cwd=tmp_path, check=True)
    run = Run(tmp_path / "run")
    losses = [line["loss"] for line in run.metrics() if "loss" in line]
    assert run.results()["kind"] == "toy" and run.metrics()[-1]["epoch"] == 3 and losses[-1] < losses[0]
    assert (
        run.results()["test"]["concordance"] > 0.75 and pd.read_csv(run.predictions_file)["score"].min() == 0
    )
