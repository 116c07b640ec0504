"""The end of `train`: calibrate on validation, save the model, and only then look at the test scores."""

import platform
from importlib.metadata import version

from torch import Tensor

from embryo_dist import __version__
from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.data.task import Task
from embryo_dist.evaluation.calibration import calibrate
from embryo_dist.evaluation.scores import Indices, score_rows
from embryo_dist.inference.outliers import summarise
from embryo_dist.models.saved import Model, save_model
from embryo_dist.reports.inputs import ReportInputs
from embryo_dist.reports.report import PageNotDrawn, write_report
from embryo_dist.runs import ModelSource, Run
from embryo_dist.terminal import say


def finalize(
    run: Run,
    model: Model,
    task: Task,
    rows: dict[str, Indices],
    features: dict[str, Tensor],
    options: ReportOptions,
    notes: tuple[str, ...] = (),
) -> None:
    """Finish `run`, whose classifier is class-balanced. `rows` and `features` have every split."""
    model.eval()
    calibration = calibrate(model, features["val"], task.labels(rows["val"]))
    model.summary = summarise(task.shards, rows, features)
    save_model(model, run.model_file)
    val, test = (score_rows(model, task, rows[split], features[split]) for split in ("val", "test"))
    source = ModelSource(run.model_file, run)
    evidence = ReportInputs(
        source, model, task, test, features["test"], val, calibration, _versions(), "test", notes
    )
    try:
        write_report(evidence, options, run.folder)
    except PageNotDrawn as error:
        say(str(error))


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "timm", "scikit-learn", "numpy")}
    return {"embryo-dist": __version__, "python": platform.python_version(), **libraries}
