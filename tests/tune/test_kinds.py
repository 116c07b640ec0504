"""Sweeps and studies of ordered, numeric and several targets, on real Ray."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import somersd

from embryo_dist import StudyConfig, SweepConfig, UserError, study, sweep
from embryo_dist.cli import main
from embryo_dist.runs import Run
from embryo_dist.tune.pages.statistics import MEAN, Resampled
from tests.browser import open_page
from tests.cluster.isolation import require_isolation
from tests.evaluation.simulating import scored, target
from tests.tune.cohort import cohort_shards

SMALL = {"backbone": "cbr-tiny", "epochs": 1, "wandb": "disabled", "where": ["clinic=east,north"]}
GRADES = {"c": 0, "b": 1, "a": 2, "nonviable": 0, "viable": 1}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return cohort_shards(tmp_path_factory.mktemp("shards"), count=240)


def concordance(table, prefix=""):
    labels = table[f"{prefix}label"].map(lambda cell: GRADES.get(cell, cell))
    return (somersd(labels, table[f"{prefix}score"]).statistic + 1) / 2


@pytest.mark.parametrize(
    ("options", "prefixes", "title"),
    [
        pytest.param({"task": "grade"}, [""], "Concordance", marks=pytest.mark.slow),
        pytest.param({"numeric": ["diameter"]}, [""], "Concordance", marks=pytest.mark.slow),
        (
            {"task": ["viability", "grade", "diameter"], "numeric": ["diameter"], "covariates": ["age"]},
            ["viability_", "grade_", "diameter_"],
            "mean score",
        ),
    ],
    ids=["ordinal", "numeric", "several"],
)
def test_a_sweep_ranks_by_concordance_within_its_cohort(options, prefixes, title, shards, tmp_path):
    require_isolation()
    space = {"search": "grid", "space": {"head": ["mlp", "rff"]}}
    trials = sweep(SweepConfig(data=shards, out=tmp_path, **space, **SMALL, **options))
    for trial in trials.itertuples():
        table = pd.read_csv(tmp_path / trial.run / "validation.csv")
        assert len(table) == 33 and all(int(patient[1:]) % 3 < 2 for patient in table["patient"])
        assert trial.score == pytest.approx(np.mean([concordance(table, prefix) for prefix in prefixes]))
    assert f"Validation {title} {trials['score'][0]:.3f}" in open_page(tmp_path / "report.html").text
    assert main(["train", "--config", str(tmp_path / "best.yaml")]) == 0
    best = Run(tmp_path / "best").config()
    assert (best.where, best.covariates) == (("clinic=east,north",), tuple(options.get("covariates", ())))


@pytest.mark.slow
def test_a_study_tabulates_each_kind(shards, tmp_path):
    require_isolation()
    figures = ["curve", "roc", "tsne", "gradcam"]
    kinds = {
        "ordinal": {"task": "grade"},
        "numeric": {"numeric": ["diameter"]},
        "several": {"task": ["viability", "gardner"]},
        "transfer": {"task": "implanted", "transfer": "transfer"},
    }
    runs, tables = {}, {}
    for name, task in kinds.items():
        runs |= {name: task, f"{name}-age": task | {"covariates": ["age"]}}
        tables[name] = {
            "runs": [name, f"{name}-age"],
            "by": ["covariates"],
            "split": "test",
            "figures": figures,
        }
    tables["all"] = {"runs": list(kinds), "by": ["task"], "figures": ["curve", "roc"]}
    found = study(StudyConfig(data=shards, out=tmp_path, seeds=1, runs=runs, tables=tables, **SMALL))
    found = found.set_index(["table", "run", "metric"]).sort_index()

    for name, metric in (
        ("ordinal", "concordance"),
        ("numeric", "concordance"),
        ("several", "viability_auc"),
    ):
        prefix = "viability_" * (name == "several")
        plain, aged = (
            concordance(
                pd.read_csv(tmp_path / f"runs/{run}/seed-0/predictions.csv").query("split == 'test'"), prefix
            )
            for run in (name, f"{name}-age")
        )
        row = found.loc[name, f"{name}-age", metric]
        assert (row["mean"], row["difference"]) == pytest.approx((aged, aged - plain))
        assert row["options"] == "covariates age"
    assert found.loc["all", "difference"].isna().all()
    text = open_page(tmp_path / "report.html").text
    assert "The largest errors" in text and text.count("Of several tasks") == 2
    assert "Quadratic kappa" in text and "icm: Concordance" in text and "different embryos or labels" in text


def test_a_task_with_too_few_labels_is_left_out_of_the_mean_that_ranks():
    patients, score = np.arange(40), np.linspace(0.1, 0.9, 40)
    each = [
        scored(target(), labels, np.c_[1 - score, score], patients) for labels in (score > 0.5, score < 0.15)
    ]
    each[1] = replace(
        each[1], target=target(name="rare"), samples=each[1].samples.rename(columns={"t": "rare"})
    )
    assert [Resampled(each, as_ranked).draws[MEAN][0] for as_ranked in (True, False)] == [1, 0.5]


def test_what_validation_cannot_see_is_not_compared_on_it():
    with pytest.raises(UserError, match="covariates cannot be searched"):
        SweepConfig(data="shards", out="out", space={"covariates": [[], ["age"]]})
    runs, table = (
        {"plain": {}, "age": {"covariates": ["age"]}},
        {"runs": ["plain", "age"], "by": ["covariates"]},
    )
    with pytest.raises(UserError, match="give it `split: test`"):
        StudyConfig(data="shards", out="out", runs=runs, tables={"Age": table})
