"""The shipped files, and what the options of a sweep or study mean. Nothing here starts Ray."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from embryo_dist import StudyConfig, SweepConfig, UserError
from embryo_dist.config.commands import parse
from embryo_dist.config.schema import read_yaml, to_values
from embryo_dist.training.plan import plan
from embryo_dist.tune.devices import Machine, Share, divide
from embryo_dist.tune.search import propose

SHIPPED = Path(__file__).parents[2] / "tune"
PLACES = {"data": "shards", "out": "out"}


def shipped(name, *flags, data="shards"):
    command = "study" if "runs" in read_yaml(SHIPPED / name) else "sweep"
    return parse([command, "--config", str(SHIPPED / name), "--data", str(data), "--out", "out", *flags])[1]


@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.iterdir()))
def test_every_shipped_file_loads_and_survives_being_queued(name, blob_shards):
    options = shipped(name)
    assert len(options.samples()) > 1
    assert type(options)(**to_values(options)).samples() == options.samples()
    if isinstance(options, SweepConfig):
        for sample in shipped(
            name, "--backbone", "cbr-tiny", data=blob_shards
        ).samples():  # The fewest blocks.
            assert plan(sample, ranks=1).backbone.name == "cbr-tiny"


def test_the_default_is_the_joint_sweep_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert SweepConfig(**PLACES).axes == shipped("joint.yaml").axes


def test_a_given_option_is_not_searched_even_at_its_default():
    options = shipped("joint.yaml", "--head", "mlp", "--temperature", "0.3", "--trials", "9")
    assert (list(options.axes), options.count) == (["unfreeze"], 4)
    assert {(sample.head, sample.temperature) for sample in options.samples()} == {("mlp", 0.3)}
    assert list(shipped("joint.yaml", "--method", "ce").axes) == ["unfreeze"]


def test_a_given_option_selects_the_runs_of_a_study():
    day_5 = shipped("paya.yaml", "--hpi", "115", "--backbone", "cbr-tiny")
    assert set(day_5.runs) - set(day_5.kept) == {"vgg16"}
    assert {(sample.hpi, sample.backbone) for sample in day_5.samples()} == {(115, "cbr-tiny")}
    assert set(shipped("paya.yaml", "--hpi", "90", "--method", "ce").kept) >= {"ce", "scratch"}
    assert set(shipped("rymarczyk.yaml", "--backbone", "resnet18").kept) == {
        "resnet18-supervised",
        "resnet18-simclr",
    }
    table = shipped("rymarczyk.yaml")
    assert (len({(each.backbone, each.method) for each in table.samples()}), table.seeds) == (8, 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"space": {"temprature": [0.1]}}, "did you mean temperature"),
        ({"space": {"temperature": [0.1, -1]}}, "--temperature cannot be -1"),
        ({"space": {"temperature": 0.1}}, "should be a list"),
        ({"space": {"temperature": {"low": 1, "high": 0.1}}}, "A below B"),
        ({"space": {"seed": {"low": 0, "high": 9, "log": True}}}, "above 0"),
        ({"space": {"batch_size": {"low": 2.5, "high": 9}}}, "--batch-size cannot be 2.5"),
        ({"space": {"out": ["a"]}}, "under --out"),
        ({"space": {}}, "is empty"),
        ({"search": "grid"}, "A grid takes lists"),
        ({"search": "grid", "space": {name: list(range(1, 99)) for name in ("seed", "epochs")}}, "at most"),
        ({"trials": 10**6}, "--trials cannot be"),
        ({"devices": 2, "runs_per_device": 2}, "one-rank"),
    ],
)
def test_a_mistake_in_a_sweep_is_one_sentence(values, message):
    with pytest.raises(UserError, match=message):
        SweepConfig(**PLACES | values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"runs": {}}, "needs `runs`"),
        ({"tables": {}}, "needs `tables`"),
        ({"runs": {"a": {"init": "b"}, "b": {}}}, "list it after"),
        ({"runs": {"a": {}, "../b": {}}}, "cannot name"),
        ({"runs": {"a": {"seed": 1}}}, "use `seeds`"),
        ({"runs": {"a": {"head": "rff"}}, "head": "mlp"}, "contradicts"),
        ({"tables": {"T": {"runs": ["aa"], "by": ["head"]}}}, "did you mean a"),
        ({"tables": {"T": {"runs": ["a"], "by": ["heads"]}}}, "did you mean head"),
        ({"tables": {"T": {"runs": ["a"], "by": ["head"], "figures": ["tsne"]}}}, "split: test"),
    ],
)
def test_a_mistake_in_a_study_is_one_sentence(values, message):
    sound = {"runs": {"a": None}, "tables": {"T": {"runs": ["a"], "by": ["head"]}}}
    with pytest.raises(UserError, match=message):
        StudyConfig(**PLACES | sound | values)


def search(score=lambda values: 0.5, **options):
    config, tried = SweepConfig(**PLACES, **options), []
    for _ in range(config.count):
        values = propose(config, tried)
        tried.append((values, score(values)))
    return [values for values, _ in tried]


@pytest.mark.parametrize("kind", ["grid", "random", "optuna"])
def test_a_finite_space_is_covered_once(kind):
    space = {"head": ["mlp", "rff", "mlp"], "unfreeze": [1, "2", "all"], "batch-size": [4, 8]}
    found = [tuple(values.values()) for values in search(search=kind, space=space, trials=99)]
    assert sorted(found, key=repr) == sorted(
        itertools.product(["mlp", "rff"], [1, 2, "all"], [4, 8]), key=repr
    )


def test_optuna_closes_in_on_the_best_where_random_search_does_not():
    space = {"lr": {"low": "1e-6", "high": 1, "log": True}, "epochs": {"low": 1, "high": 50}}

    def distance(values):
        return abs(math.log10(values["lr"]) + 5)

    drawn = {
        kind: search(lambda values: -distance(values), search=kind, space=space, trials=40)
        for kind in ("optuna", "random")
    }
    assert all(1e-6 <= each["lr"] <= 1 and each["epochs"] in range(1, 51) for each in drawn["optuna"])
    late = {kind: np.median([distance(values) for values in found[20:]]) for kind, found in drawn.items()}
    assert late["optuna"] < late["random"] / 2
    assert search(search="random", space=space, trials=5) == drawn["random"][:5]


def test_the_first_trials_cover_every_axis():
    first = search(trials=8)
    assert sorted(int(8 * math.log(each["temperature"] / 0.02, 50)) for each in first) == list(range(8))
    assert [len({each[name] for each in first}) for name in ("head", "unfreeze")] == [3, 4]
    assert sorted(each["epochs"] for each in search(space={"epochs": {"low": 1, "high": 3}})) == [1, 2, 3]


def test_devices_are_divided_between_runs():
    dgx = Machine(cpus=96, gpus=8)
    assert divide([dgx], 1, 1) == Share(cpus=12, gpus=1, at_once=8)
    assert divide([dgx], 1, 3) == Share(cpus=4, gpus=0.3333, at_once=24)
    assert divide([dgx, dgx, Machine(4, 2)], 3, 1) == Share(cpus=36, gpus=3, at_once=4)
    assert divide([Machine(1, 4)], 1, 1) == Share(cpus=0.25, gpus=1, at_once=4)
    assert divide([Machine(64, 0)], 1, 1) == Share(cpus=16, gpus=0, at_once=4)
    with pytest.raises(UserError, match=r"needs 9 GPUs on one node.*is 8"):
        divide([dgx, dgx], 9, 1)
