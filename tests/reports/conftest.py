import functools

import pytest

from embryo_dist import CrossvalConfig, crossval
from embryo_dist.runs import Run
from tests.evaluation.finishing import finish
from tests.reports.studies import study

KINDS = {
    "binary": {
        "task": "viability",
        "covariates": ("age", "clinic"),
        "raters": "second_look",
        "subgroups": "record",
        "sensitivity": 0.9,
    },
    "multiclass": {"task": "quality"},
    "ordinal": {"task": "grade"},
    "numeric": {"numeric": "diameter"},
    "several": {"task": ("implanted", "gardner"), "transfer": "transfer", "raters": "panel"},
}


@pytest.fixture(scope="package")
def study_shards(tmp_path_factory):
    return study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="package")
def trained(study_shards, tmp_path_factory):
    """A finished run of one of `KINDS`, or a cross-validation of `folds`, made when it is first asked for."""

    @functools.cache
    def of(kind):
        out = tmp_path_factory.mktemp("runs") / kind
        if kind != "folds":
            return finish(study_shards, out, **KINDS[kind])
        quick = {"backbone": "cbr-tiny", "unfreeze": 0, "devices": 1, "wandb": "disabled"}
        crossval(CrossvalConfig(data=study_shards, out=out, folds=3, **quick, **KINDS["binary"]))
        return Run(out)

    return of
