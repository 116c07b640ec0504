"""`dashboard`: ready W&B workspaces over the keys that training logs."""

import os
from typing import Any

from embryo_dist.config.tracking import DashboardConfig
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.outputs import WORKSPACES, check_output
from embryo_dist.terminal import say
from embryo_dist.tracking.writer import AXES, SECONDS_TO_CONNECT, cause

SWEPT = ("temperature", "head", "unfreeze", "batch_size", "lr")


def dashboard(config: DashboardConfig) -> dict[str, str]:
    """Create the training, sweep and throughput workspaces, and return where each is."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    try:
        sections = _sections()
    except ImportError:
        raise UserError("`dashboard` needs wandb-workspaces: install the `dashboard` extra.") from None
    places = {}
    if config.out is None:
        places = _save(sections, config)
    else:
        check_output(WORKSPACES, config.out)
        for name, workspace in _workspaces(sections, config.wandb_entity or "", config.wandb_project).items():
            places[name] = str(path := config.out / f"{name}.json")
            write_text(
                path, workspace._model.spec.model_dump_json(by_alias=True, exclude_none=True, indent=1)
            )
    for name, place in places.items():
        say(f"{name}: {place}")
    return places


def _sections() -> dict[str, dict[str, list[Any]]]:
    """Each workspace's sections, and each section's panels."""
    import wandb_workspaces.reports.v2 as panels

    def lines(title: str, *keys: str) -> Any:
        return panels.LinePlot(title=title, x=AXES.get(keys[0], "step"), y=list(keys))

    score = panels.SummaryMetric("score")
    axes = [panels.ParallelCoordinatesPlotColumn(axis) for axis in (*map(panels.Config, SWEPT), score)]
    return {
        "training": {
            "Learning": [
                lines("Loss, and its level at chance", "loss", "chance_loss"),
                lines("Validation score", "val_auc", "val_score"),
                lines("Validation accuracy", "val_accuracy"),
                lines("Spread of the embeddings (0 is collapse)", "spread"),
                lines("Learning rate", "lr"),
                lines("Negatives for each anchor", "negatives"),
            ],
            "Final model": [
                lines("ROC", "roc/true_positive_rate"),
                lines("Calibration", "calibration/observed"),
                panels.MediaBrowser(title="Confusion matrix", media_keys=["confusion_matrix"]),
            ],
        },
        "sweep": {
            "Trials": [
                panels.ParallelCoordinatesPlot(title="Options and score", columns=axes),
                lines("Validation score", "val_auc", "val_score"),
                lines("Spread of the embeddings (0 is collapse)", "spread"),
            ],
            "One option at a time": [
                panels.ScatterPlot(title=f"Score by {name}", x=panels.Config(name), y=score) for name in SWEPT
            ],
        },
        "throughput": {
            "Speed": [
                lines("Views a second", "views_per_second"),
                lines("Seconds waiting for data", "data_wait_seconds"),
                lines("GPU memory (GiB)", "gpu_memory_gib"),
                panels.ScatterPlot(
                    title="Views a second by devices",
                    x=panels.Config("devices"),
                    y=panels.SummaryMetric("views_per_second"),
                ),
            ]
        },
    }


def _workspaces(sections: dict[str, dict[str, list[Any]]], entity: str, project: str) -> dict[str, Any]:
    from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

    return {
        name: Workspace(
            entity=entity,
            project=project,
            name=f"embryo-dist {name}",
            sections=[Section(name=title, panels=panels, is_open=True) for title, panels in own.items()],
            settings=WorkspaceSettings(x_axis="step", max_runs=50),
        )
        for name, own in sections.items()
    }


def _save(sections: dict[str, dict[str, list[Any]]], config: DashboardConfig) -> dict[str, str]:
    import wandb

    try:
        wandb.setup(wandb.Settings(silent=True, x_graphql_retry_max=2))
        api = wandb.Api(timeout=int(SECONDS_TO_CONNECT))
        workspaces = _workspaces(sections, config.wandb_entity or api.default_entity, config.wandb_project)
        return {name: workspace.save().url for name, workspace in workspaces.items()}
    except Exception as error:  # W&B's errors share no base class.
        raise UserError(
            f"W&B did not save the workspaces ({cause(error)}): check `wandb login`, the network and that "
            f"the project {config.wandb_project} exists, or write them to a folder with --out."
        ) from None
