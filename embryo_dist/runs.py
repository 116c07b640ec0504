"""The files of a run folder."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from embryo_dist.config.schema import read_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.tables import read_table

FOLDS_FILE = "crossval.json"
"""Marks the folder of a cross-validation, and says how many folds it has."""
FOLDS_FORMAT = 1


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
    def images_file(self) -> Path:
        """The hashes of the images of those patients, and of the test patients."""
        return self.folder / "images.csv"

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
    def provenance_file(self) -> Path:
        """How the model was made. It is written after the model, and marks the end of training."""
        return self.folder / "provenance.json"

    @property
    def predictions_file(self) -> Path:
        return self.folder / "predictions.csv"

    @property
    def report_file(self) -> Path:
        return self.folder / "report.html"

    @property
    def results_file(self) -> Path:
        """The last of the report's three files, all of which can be made again from the model."""
        return self.folder / "results.json"

    def is_on(self, fingerprint: str) -> bool:
        """Whether the run is on the shards that have this fingerprint."""
        return self.fingerprint_file.read_text().strip() == fingerprint

    def config(self) -> TrainConfig:
        return TrainConfig(**read_yaml(self.config_file))

    def metrics(self) -> list[dict[str, Any]]:
        *whole, _being_written = self.metrics_file.read_text().split("\n")
        return [json.loads(line) for line in whole]

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = json.loads(self.results_file.read_text())
        return results

    def provenance(self) -> dict[str, Any]:
        """`trained_with`, each target's `calibration`, and `notes`. Before 0.4.0, results.json had them."""
        if self.provenance_file.exists():
            return dict(json.loads(self.provenance_file.read_text()))
        old = self.results()
        return {key: old[key] for key in ("trained_with", "notes")} | {
            "calibration": {old["task"]: old["calibration"]}
        }

    @property
    def trained(self) -> bool:
        return self.model_file.exists() and (self.provenance_file.exists() or self.results_file.exists())

    def patients(self) -> set[str]:
        """Everyone whose embryos trained the model or steered it through validation."""
        return set(read_table(self.patients_file)["patient"])


def validation_score(metrics: dict[str, Any]) -> float | None:
    """Of an epoch's line in metrics.jsonl: the AUC, a concordance, or their mean over several tasks."""
    score: float | None = metrics.get("val_score", metrics.get("val_auc"))
    return score


@dataclass(frozen=True)
class ModelSource:
    """A model's file, with the run that made it if that is at hand."""

    file: Path
    run: Run | None
    crossval: Path | None = None
    """The cross-validation in whose ensemble it serves."""

    @property
    def owner(self) -> Path:
        """What the user named."""
        return self.crossval or self.path

    @property
    def path(self) -> Path:
        return self.run.folder if self.run else self.file

    def run_on(self, fingerprint: str) -> Run | None:
        """The run, if it trained on the shards that have this fingerprint."""
        return self.run if self.run and self.run.is_on(fingerprint) else None


def find_model(path: Path) -> ModelSource:
    """The model of a run folder or a file. A file that lies in its run is not parted from it."""
    if (path / FOLDS_FILE).is_file():
        raise UserError(
            f"{path} holds a model for each fold, and one is needed here: name {fold_folder(path, 0)}."
        )
    run = Run(path.parent if path.is_file() else path)
    file = path if path.is_file() else run.model_file
    if not file.is_file():
        fix = "run its `train` command again" if run.config_file.is_file() else "name the --out of a `train`"
        raise UserError(f"{path} holds no {file.name}: {fix}.")
    whole = file == run.model_file and run.config_file.is_file() and run.fingerprint_file.is_file()
    return ModelSource(file, run if whole else None)


def find_models(path: Path) -> list[ModelSource]:
    """The model of a run folder or a file, or those of a cross-validation's folds."""
    if not (path / FOLDS_FILE).is_file():
        return [find_model(path)]
    folds = [fold_folder(path, fold) for fold in range(read_folds(path)["folds"])]
    if not all(Run(fold).model_file.is_file() for fold in folds):
        raise UserError(f"{path} lacks the model of a fold: run its `crossval` command again.")
    return [replace(find_model(fold), crossval=path) for fold in folds]


def read_folds(crossval: Path) -> dict[str, Any]:
    """How many `folds` a cross-validation has, and their W&B `group`."""
    try:
        saved = {
            key: json.loads((crossval / FOLDS_FILE).read_text())[key] for key in ("folds", "format", "group")
        }
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{crossval / FOLDS_FILE} is damaged: copy it again.") from None
    if saved["format"] != FOLDS_FORMAT:
        raise UserError(f"{crossval} is a cross-validation of format {saved['format']}: upgrade embryo-dist.")
    return saved


def fold_folder(crossval: Path, fold: int) -> Path:
    return crossval / "folds" / str(fold)
