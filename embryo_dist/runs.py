"""The files of a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embryo_dist.config.schema import read_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.outputs import RUN, check_output
from embryo_dist.tables import read_table


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def config_file(self) -> Path:
        return self.folder / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def patients_file(self) -> Path:
        """Whom the model has seen, through `--init` too: `patient`, and `split` (train or val)."""
        return self.folder / "patients.csv"

    @property
    def fingerprint_file(self) -> Path:
        """Names the shards that the run is on, wherever they are moved."""
        return self.folder / "shards.sha256"

    @property
    def validation_file(self) -> Path:
        """The validation probe's scores at the epoch that is kept."""
        return self.folder / "validation.csv"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def model_file(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def predictions_file(self) -> Path:
        return self.folder / "predictions.csv"

    @property
    def report_file(self) -> Path:
        return self.folder / "report.html"

    @property
    def results_file(self) -> Path:
        """Written last: a run that has it is done."""
        return self.folder / "results.json"

    def check_free(self) -> None:
        check_output(RUN, self.folder)

    def config(self) -> TrainConfig:
        return TrainConfig(**read_yaml(self.config_file))

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics_file.read_text().splitlines()]

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = json.loads(self.results_file.read_text())
        return results

    def patients(self) -> set[str]:
        """Everyone whose embryos trained the model or steered it through validation."""
        return set(read_table(self.patients_file)["patient"])


def finished_run(folder: Path) -> Run:
    run = Run(folder)
    if folder.is_file():
        raise UserError(f"{folder} is a file: name its run's folder, the --out of a `train`.")
    if not run.model_file.is_file():
        mend = "run its `train` command again" if run.config_file.is_file() else "name the --out of a `train`"
        raise UserError(f"{folder} holds no {run.model_file.name}: {mend}.")
    return run
