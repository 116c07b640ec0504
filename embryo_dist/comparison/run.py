"""`compare`: what two models of one task each rely on, and how alike their layers are."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from embryo_dist.comparison.findings import sensitivity_findings, svcca_findings
from embryo_dist.comparison.measure import measure
from embryo_dist.comparison.page import write_comparison
from embryo_dist.comparison.perturbations import perturbations
from embryo_dist.comparison.selection import select
from embryo_dist.comparison.sensitivity import by_patient, summarise
from embryo_dist.config.comparison import CompareConfig
from embryo_dist.config.schema import read_yaml, to_yaml
from embryo_dist.distributed.world import alone
from embryo_dist.evaluation.checks import described, shards_for
from embryo_dist.files import write_text
from embryo_dist.models.saved import load_model
from embryo_dist.outputs import COMPARISON, claimed
from embryo_dist.runs import ModelSource, find_model
from embryo_dist.shards.reading import Shards
from embryo_dist.tables import write_table
from embryo_dist.terminal import say


@dataclass(frozen=True, eq=False)
class Comparison:
    sensitivity: pd.DataFrame
    svcca: pd.DataFrame
    page: Path


def compare(config: CompareConfig) -> Comparison:
    runs = [find_model(path) for path in config.runs]
    shards = shards_for(runs[0], config.data)
    record, record_file = _record(config, runs, shards), config.out / "config.yaml"
    page = config.out / "report.html"
    with claimed(COMPARISON, config.out, [shards.location], record):
        if record_file.exists():
            say("This comparison is done.")
        else:
            _compare(config, runs, shards, page)
            write_text(record_file, record)
    say(f"Report: {page}")
    tables = (pd.read_csv(config.out / f"{name}.csv") for name in ("sensitivity", "svcca"))
    return Comparison(next(tables), next(tables), page)


def _compare(config: CompareConfig, runs: Sequence[ModelSource], shards: Shards, page: Path) -> None:
    models = [load_model(run.file) for run in runs]
    cards = [described(run) for run in runs]
    selection = select(runs, cards, shards, config)
    say(f"A is {runs[0].path}, and B is {runs[1].path}.")
    for note in selection.notes:
        say(note)
    grid = perturbations(shards.manifest.preprocessing, config.texture_window)
    measured = measure(models, shards, selection.rows, grid, alone().device)
    patients = by_patient(measured.changes)
    sensitivity = summarise(patients)
    tables = {"changes": measured.changes, "sensitivity": sensitivity, "svcca": measured.svcca}
    for name, table in tables.items():
        write_table(table, config.out / f"{name}.csv")
    write_comparison(page, config, cards, shards, selection, grid, measured, patients, sensitivity)
    for sentence in (*sensitivity_findings(sensitivity), *svcca_findings(measured.svcca)):
        say(sentence)


def _record(config: CompareConfig, runs: Sequence[ModelSource], shards: Shards) -> str:
    """config.yaml, written last. Its digest tells a run that was trained again in the same folder."""
    digest = hashlib.sha256(shards.fingerprint.encode())
    for run in runs:
        digest.update(run.file.read_bytes())
    heading, file = f"# Shards and models: {digest.hexdigest()}\n", config.out / "config.yaml"
    stored = file.read_text("utf-8", "replace") if file.is_file() else ""
    # Compared as options, not as text: an earlier release wrote fewer of them.
    same = stored.startswith(heading) and CompareConfig(**read_yaml(file)) == config
    return stored if same else heading + to_yaml(config)
