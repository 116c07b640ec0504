"""`runs`: a table of the runs under a folder. It writes nothing, and loads no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.schema import read_yaml, to_values
from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import TRAIN_OPTIONS, RunsConfig
from embryo_dist.errors import UserError
from embryo_dist.files import is_locked
from embryo_dist.outputs import DETECTOR
from embryo_dist.runs import FOLDS_FILE, Run, fold_folder, read_folds, validation_score
from embryo_dist.tables import read_table
from embryo_dist.terminal import say
from embryo_dist.tune.pages.formatting import shown
from embryo_dist.tune.state import SweepState
from embryo_dist.tune.trial import ENCODER_TRAINED

Row = dict[str, Any]

NOT_COMPARED = ("out", "wandb_group")
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, UserError)


def list_runs(config: RunsConfig) -> pd.DataFrame:
    """Print and return a row for each run: its state, the options that differ, and its scores."""
    if not config.dir.is_dir():
        raise UserError(f"{config.dir} is not a folder: name one that holds runs.")
    found = [(run.folder, *_read(run, verdict)) for run, verdict in _find(config.dir)]
    readable = [options for _, _, options in found if options]
    differing = [
        name
        for name in TRAIN_OPTIONS
        if name not in NOT_COMPARED and any(each[name] != readable[0][name] for each in readable)
    ]
    rows = [
        {"run": str(folder.relative_to(config.dir)), **{name: options.get(name) for name in differing}, **row}
        for folder, row, options in found
    ]
    columns = ["run", "state", *differing, "val_score"]
    scores = sorted({name for row in rows for name in row} - {*columns, "note"})
    table = pd.DataFrame(rows, columns=[*columns, *scores, "note"], dtype=object)
    table = table.astype(dict.fromkeys(["val_score", *scores], float))
    say(_as_text(table, ["val_score", *scores]) if rows else f"there is no run under {config.dir}")
    return table.infer_objects()


def _find(root: Path) -> Iterator[tuple[Run, Row]]:
    """Each run, with the state and note that its sweep or study has recorded, if any."""
    verdicts = {place: verdict for above in root.parents[:3] for place, verdict in _verdicts(above).items()}
    for place, folders, _ in os.walk(root):
        run = Run(Path(place))
        verdicts |= _verdicts(run.folder)
        with suppress(OSError):  # A folder that we may not read.
            if run.folder in verdicts or _is_run(run):
                yield run, verdicts.get(run.folder, {})
                folders[:] = set(folders) - {"wandb", "checkpoints"}
        folders.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _is_run(run: Run) -> bool:
    marked = run.fingerprint_file.exists() or (run.folder / FOLDS_FILE).exists()
    return marked or (run.metrics_file.exists() and not DETECTOR.is_in(run.folder))


def _verdicts(folder: Path) -> dict[Path, Row]:
    """How the runs of a sweep or study in `folder` ended. Without its record, they speak for themselves."""
    ended = []
    with suppress(*_DAMAGE):
        sweep = SweepState.read(folder)
        ended += [(sweep.run(n).folder, each.status, each.cause) for n, each in enumerate(sweep.trials, 1)]
    with suppress(*_DAMAGE):
        study = read_table(folder / "runs.csv").query("status == 'failed'")
        ended += [(folder / each.folder, each.status, each.cause) for each in study.itertuples()]
    states = {"finished": "done", "pruned": "pruned", "failed": "failed"}
    return {place: {"state": states[how], "note": cause} for place, how, cause in ended if how in states}


def _read(run: Run, verdict: Row) -> tuple[Row, Row]:
    """A run's state, scores and note, and its options."""
    row: Row = {}
    options, step, notes, running = {}, 0, [], is_locked(run.folder)
    state = "done" if (run.folder / ENCODER_TRAINED).exists() else verdict.get("state")

    @contextmanager
    def reading(file: Path, *, expected: bool = False) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if expected:
                notes.append(f"{file.name} is missing")
        except _DAMAGE:
            notes.append(f"{file.name} is damaged")

    folds: list[Run] = []
    with reading(run.folder / FOLDS_FILE):
        folds = [Run(fold_folder(run.folder, fold)) for fold in range(read_folds(run.folder)["folds"])]
    config_file = (folds[0] if folds else run).config_file
    with reading(config_file, expected=run.fingerprint_file.exists() and not running):
        given = read_yaml(config_file)
        options = to_values(TrainConfig(**{name: given[name] for name in TRAIN_OPTIONS if name in given}))
        if options["unfreeze"] == 0:
            options["method"] = "frozen"
        options |= {"fold": None} if folds else {}
    with reading(run.metrics_file):
        for metrics in run.metrics():
            step = int(metrics["step"])
            if metrics.get("kept"):
                score = validation_score(metrics)
                row["val_score"] = score and float(score)
        if not running and run.metrics_file.read_bytes()[-1:].strip():
            notes.append(f"{run.metrics_file.name} ends in half a line")
    with reading(run.checkpoints):  # A signal saves between two lines of metrics.
        step = max([step, *(int(file.name.split("-")[1]) for file in run.checkpoints.glob("step-*"))])
    if run.results_file.exists():
        state = "damaged"
        with reading(run.results_file):
            row |= _scores(run.results())
            state = "done"
    done = sum(fold.results_file.exists() for fold in folds)
    stopped = f"stopped after {done} of {len(folds)} folds" if folds else f"stopped at step {step}"
    state = "running" if running else state or stopped
    if state == "failed":
        notes.append(verdict["note"])
    return row | {"state": state, "note": "; ".join(notes)}, options


def _scores(results: dict[str, Any]) -> Row:
    """Such as `test_auc`, or with several tasks `quality_test_concordance`."""
    tasks = {"": results} | {f"{task}_": own for task, own in results.get("tasks", {}).items()}
    scores = {}
    for (prefix, own), split in product(tasks.items(), ("test", "out_of_fold")):
        metrics = own.get(split) or {}
        first = "concordance" if "concordance" in metrics else "auc"  # Grades have both.
        if metrics.get(first) is not None:
            scores[f"{prefix}{split}_{first}"] = float(metrics[first])
    return scores


def _as_text(table: pd.DataFrame, scores: list[str]) -> str:
    """A line a run, however wide, so that `grep` finds whole rows."""
    text = table.map(lambda cell: "" if cell is None else shown(cell))
    text[scores] = table[scores].map(lambda score: "" if pd.isna(score) else f"{score:.3f}")
    columns = [[name, *cells] for name, cells in text.items() if any(cells)]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))
