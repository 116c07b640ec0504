from dataclasses import replace

import pytest

from embryo_dist.config.demo import DemoConfig
from embryo_dist.errors import UserError
from embryo_dist.runs import Run
from embryo_dist.shards.reading import open_shards
from embryo_dist.synthetic.cohort import simulate
from embryo_dist.synthetic.demo import demo
from embryo_dist.tables import read_table
from embryo_dist.training.train import train


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    config = DemoConfig(out=tmp_path_factory.mktemp("demo"), patients=20, epochs=1, wandb="disabled")
    return config, demo(config)


def test_the_demo_runs_the_whole_job(small):
    config, results = small
    assert results == Run(config.out / "run").results()
    assert "synthetic" in (config.out / "run/report.html").read_text().lower()
    shards = open_shards(config.out / "shards")
    assert shards.manifest.synthetic
    assert shards.manifest.preprocessing.hpi == (90, 115)
    assert shards.manifest.preprocessing.planes == (-15, 0, 15)


def test_only_empty_wells_are_left_out(small):
    out = small[0].out
    rejected, samples = read_table(out / "shards/rejected.csv"), read_table(out / "shards/samples.csv")
    assert set(rejected["reason"]) == {"empty well"}
    assert set(rejected["embryo"].value_counts()) == set(samples["embryo"].value_counts()) == {2}
    assert {*rejected["embryo"], *samples["embryo"]} == set(read_table(out / "labels.csv")["embryo"])


def test_quality_is_known_of_viable_embryos_alone(small):
    labels = read_table(small[0].out / "labels.csv")
    pairs = set(zip(labels["viability"], labels["quality"], strict=True))
    assert pairs == {("viable", "high"), ("viable", "low"), ("nonviable", "")}
    assert labels["patient"].value_counts().min() >= 2


def test_a_second_run_changes_nothing(small, capsys):
    config, results = small
    outputs = [next(config.out.glob("frames/*/*.jpg")), config.out / "run/model.safetensors"]
    before = [path.stat().st_mtime_ns for path in outputs]
    assert demo(config) == results
    assert [path.stat().st_mtime_ns for path in outputs] == before
    assert "already done" in capsys.readouterr().out


def test_another_cohort_is_refused(small):
    with pytest.raises(UserError, match="holds a demo of other options"):
        demo(replace(small[0], seed=1))


def test_a_users_own_labels_are_never_taken_for_synthetic(tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    with pytest.raises(UserError, match="the demo did not make it"):
        demo(DemoConfig(out=tmp_path))
    assert (tmp_path / "labels.csv").read_text() == "mine"


def test_a_seed_decides_every_frame(tmp_path):
    def frames(name, seed):
        simulate(tmp_path / name, 1, seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.jpg"))]

    assert frames("a", 0) == frames("b", 0) != frames("c", 1)


@pytest.mark.slow
def test_the_full_demo_learns_what_an_untrained_encoder_cannot_see(tmp_path):
    trained = demo(DemoConfig(out=tmp_path, wandb="disabled"))["test"]["auc"]
    untrained = train(replace(Run(tmp_path / "run").config(), out=tmp_path / "untrained", unfreeze=0))
    assert trained > 0.9
    assert untrained["test"]["auc"] < trained - 0.1
