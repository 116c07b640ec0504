"""What each kind of target, and a cross-validation, leaves in offline W&B."""

import pytest

from embryo_dist import TrainConfig, train
from embryo_dist.reports import report
from embryo_dist.runs import Run
from embryo_dist.training.train import best_score
from tests import packing
from tests.tracking.offline import attempts, every_byte
from tests.tune.cohort import cohort, cross_validate

MARKER = "zq7marker"
SMALL = {"backbone": "cbr-tiny", "epochs": 1, "wandb": "offline"}


@pytest.fixture
def shards(tmp_path, monkeypatch):
    """The marker is in every id, and in the names of the clinics and transfers."""
    monkeypatch.setattr(report, "_draw", lambda *_: None)
    pixels, samples = cohort(prefix=MARKER)
    samples[["clinic", "transfer"]] = MARKER + samples[["clinic", "transfer"]]
    return packing.pack(tmp_path / MARKER, pixels, samples)


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ({"task": "grade"}, "kappa"),
        ({"numeric": ["diameter"]}, "mae"),
        ({"task": "gardner", "where": [f"clinic={MARKER}east,{MARKER}north"]}, "icm_concordance"),
        ({"task": "implanted", "transfer": "transfer", "covariates": ["age", "clinic"]}, "auc"),
    ],
    ids=["ordinal", "numeric", "gardner", "transfer"],
)
def test_the_metrics_arrive_and_no_identifier(options, metric, shards, tmp_path):
    run = Run(tmp_path / "run")
    results = train(TrainConfig(data=shards, out=run.folder, **SMALL, **options))
    (attempt,) = attempts(run.folder)
    task, _, name = metric.rpartition("_")
    assert attempt.summary[f"test/{metric}"] == (results["tasks"][task] if task else results)["test"][name]
    assert (attempt.summary["score"], attempt.exit_code) == (best_score(run), 0)
    assert MARKER.encode() not in every_byte(run.folder / "wandb")


def test_folds_share_a_group_that_names_no_one(shards, tmp_path):
    cross_validate(shards, tmp_path / f"{MARKER}-cv", **SMALL, unfreeze="all", folds="clinic")
    folds = sorted(tmp_path.glob("*/folds/*"))
    logged = [attempt for fold in folds for attempt in attempts(fold)]
    assert [attempt.config["fold"] for attempt in logged] == [0, 1, 2]
    assert len({attempt.run["run_group"] for attempt in logged}) == 1
    assert all(MARKER.encode() not in every_byte(fold / "wandb") for fold in folds)
