"""The record of what a model has seen, through every `--init` ancestor: patients, and hashes of images.

It is a table. A row says that a `patient` of some `shards` served in a `split`, and gives the `hash` of one
of her images. A run keeps it in images.csv, and lists its patients in patients.csv. A recalibrated model
has an images.csv too, in which the patients who calibrated it count as validation.
"""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.models.saved import load_card
from embryo_dist.runs import Run, find_model
from embryo_dist.shards.copies import image_hashes
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import read_table

COLUMNS = ["shards", "patient", "split", "hash"]

UNKNOWN = "unknown"
"""The split of a row that stands for all that a model file, which has no record, was trained on."""


def record_of(samples: pd.DataFrame, shards: Shards) -> pd.DataFrame:
    """The record of having used these samples. On the same shards ids are enough, so it has no hashes yet."""
    return _record(samples[["patient", "split"]].drop_duplicates().assign(shards=shards_name(shards)))


def unknown_record() -> pd.DataFrame:
    """That of weights which may have seen anyone."""
    return _record(pd.DataFrame({"split": [UNKNOWN]}))


def read_record(model: Path, shards: Shards) -> pd.DataFrame:
    """What a run or a model file has seen, ready to be compared with `shards`."""
    source = find_model(model)
    if not (run := source.run) or not (run.patients_file.exists() or run.images_file.exists()):
        return _without_run(source.file, shards)
    record = read_table(run.images_file) if run.images_file.exists() else _recovered(run, shards, ())
    if run.patients_file.exists():
        listed = read_table(run.patients_file).merge(patient_list(record), how="left", indicator=True)
        record = pd.concat([record, _record(listed[listed["_merge"] == "left_only"])], ignore_index=True)
    return record


def patient_list(record: pd.DataFrame) -> pd.DataFrame:
    """patients.csv: everyone who trained the model, or steered it through validation."""
    return record.loc[record["split"].isin(["train", "val"]), ["patient", "split"]].drop_duplicates()


def training_digest(shards: Shards, all_patients: bool = False) -> str:
    """All that a model file keeps of its shards."""
    tars = [shard.sha256 for shard in shards.manifest.shards if all_patients or shard.split == "train"]
    return hashlib.sha256("".join(tars).encode()).hexdigest()


def is_of(record: pd.DataFrame, shards: Shards) -> pd.Series:
    return record["shards"] == shards_name(shards)


def with_hashes(record: pd.DataFrame, shards: Shards) -> pd.DataFrame:
    """`record` with a row for every image that these shards hold of its patients, at any time."""
    here = is_of(record, shards)
    served = record.loc[here, ["shards", "patient", "split"]].drop_duplicates()
    rows = np.flatnonzero(shards.samples["patient"].isin(served["patient"]))
    images = shards.samples[["patient"]].iloc[rows].assign(hash=image_hashes(shards, rows))
    return pd.concat([record[~here], _record(served.merge(images))], ignore_index=True)


def _without_run(file: Path, shards: Shards) -> pd.DataFrame:
    """The record that lies beside a recalibrated model, or else the little that a model file knows."""
    card, beside = load_card(file), Run(file.parent).images_file
    record = unknown_record()
    if card.recalibrated_on and file == Run(file.parent).model_file and beside.is_file():
        kept = read_table(beside)
        record = kept if set(card.recalibrated_on) <= set(kept.get("shards", ())) else record
    known = []
    if (record["split"] == UNKNOWN).any():
        if card.trained_on == training_digest(shards):
            known.append(shards.samples)
        elif card.trained_on == training_digest(shards, all_patients=True):
            known.append(shards.samples.assign(split="train"))
    if shards_name(shards) in card.recalibrated_on and not is_of(record, shards).any():
        known.append(shards.samples.assign(split="val"))  # It may have been any of them.
    return pd.concat([*(record_of(each, shards) for each in known), record], ignore_index=True)


def _recovered(run: Run, at_hand: Shards, descendants: tuple[Path, ...]) -> pd.DataFrame:
    """What can be found out about a run of 0.2.0, which listed only its patients."""
    own = at_hand if run.is_on(at_hand.fingerprint) else _own_shards(run)
    listed = read_table(run.patients_file)
    if own:
        trained = own.samples["patient"][own.samples["split"] != "test"]
        record = record_of(listed[listed["patient"].isin(trained)], own)
        record = record if own is at_hand else with_hashes(record, own)
    else:
        scored = read_table(run.predictions_file) if run.predictions_file.exists() else listed[:0]
        record = _record(scored.rename(columns={"digest": "hash"}))
        record = pd.concat([record, _record(listed)])

    parent, line = run.config().init, (*descendants, run.folder.resolve())
    ancestor = Run(parent) if parent and parent.resolve() not in line else None
    # Another run may have taken the ancestor's folder since.
    if ancestor and ancestor.patients_file.exists() and ancestor.patients() <= run.patients():
        record = pd.concat([record, _recovered(ancestor, at_hand, line)])
    return record.reset_index(drop=True)


def _own_shards(run: Run) -> Shards | None:
    try:
        shards = open_shards(run.config().data)
    except (UserError, OSError):
        return None
    return shards if run.is_on(shards.fingerprint) else None


def shards_name(shards: Shards) -> str:
    return shards.fingerprint[:16]


def _record(table: pd.DataFrame) -> pd.DataFrame:
    return table.reindex(columns=COLUMNS, fill_value="").astype(str).reset_index(drop=True)
