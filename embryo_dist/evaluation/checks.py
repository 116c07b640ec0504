"""What is refused before any scoring: seen patients, unsuitable shards, and columns that cannot be read."""

from pathlib import Path

import pandas as pd

from embryo_dist.config.evaluation import ReportOptions
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import to_values
from embryo_dist.errors import UserError
from embryo_dist.evaluation.columns import column, grades, groups
from embryo_dist.models.saved import Card
from embryo_dist.runs import Run
from embryo_dist.shards.identifiers import loose
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.shards.task import Task, choose_time
from embryo_dist.tables import read_table


def check_blind(seen: set[str], task: Task, options: ReportOptions) -> None:
    """Refuse `task`'s test split if it holds any of the patients whom a model has `seen`."""
    if not options.unrelated_ids:
        refuse_seen(seen, task.shards.samples["patient"].iloc[task.rows("test")])


def refuse_seen(seen: set[str], patients: pd.Series) -> None:
    if count := count_seen(seen, patients):
        raise UserError(
            f"The model or its --init ancestor has already seen {count} of the {patients.nunique()} patients "
            "to be tested: build the shards with --extend on the ones it trained on, or pass "
            "--unrelated-ids if these are other people whose ids merely coincide."
        )


def own_images(run: Run, shards: Shards) -> pd.DataFrame:
    """The samples of `shards` that `run` validated or tested on, with the split that each `was` in."""
    if "digest" not in shards.samples or not run.predictions_file.is_file():
        return shards.samples.iloc[:0].assign(was="")
    earlier = read_table(run.predictions_file).reindex(columns=["digest", "split"], fill_value="")
    earlier = earlier.drop_duplicates("digest", keep=False).rename(columns={"split": "was"})
    return shards.samples.merge(earlier, on="digest")


def check_own_images(run: Run, shards: Shards, unrelated_ids: bool) -> None:
    """Refuse shards that hold a run's own images where ids cannot show whom it has seen."""
    if (again := own_images(run, shards)).empty:
        return
    if unrelated_ids:
        if ((again["split"] == "test") != (again["was"] == "test")).any():
            raise UserError(
                f"These shards hold images of {run.folder}, split anew, so --unrelated-ids cannot be true of "
                "them: build them with --extend on the shards that it trained on."
            )
    elif not are_seen(
        {*read_table(run.predictions_file)["patient"], *run.patients()}, again["patient"]
    ).all():
        raise UserError(
            f"These shards hold images of {run.folder} under other patient ids, so nothing shows whom the "
            "model has not seen: build them with the same ids and --group-by."
        )


def are_seen(seen: set[str], patients: pd.Series) -> pd.Series:
    """Which of `patients` are among `seen`, even if a spreadsheet has changed how their ids are written."""
    return patients.map(loose).isin({loose(patient) for patient in seen})


def count_seen(seen: set[str], patients: pd.Series) -> int:
    return len(set(patients[are_seen(seen, patients)]))


def check_report_options(shards: Shards, options: ReportOptions) -> None:
    for name in options.subgroups:
        groups(shards.samples, name)
    for wanted in options.against:
        grades(shards.samples, wanted)
    if options.aggregate:
        wholes = column(shards.samples, options.aggregate)
        if (shards.samples["patient"][wholes != ""].groupby(wholes).nunique() > 1).any():
            raise UserError(
                f"One {options.aggregate} spans several patients, so --aggregate cannot average over it: "
                "name a column that lies within a patient, or use --subgroups."
            )


def matching_task(card: Card, shards: Shards) -> tuple[Task, tuple[str, ...]]:
    """A model's task on any shards, with a sentence for each way in which they were made differently."""
    task = labelled_task(card)
    hpi, notes = matching_time(card, shards)
    if task not in shards.manifest.labels:
        raise UserError(f"These shards have no column {task}, the model's task: build them with that label.")
    return Task(shards, task, hpi, card.classes), notes


def matching_time(card: Card, shards: Shards) -> tuple[float | None, tuple[str, ...]]:
    """The time at which a model can read these shards, labelled or not, and the same sentences."""
    ours, theirs = card.preprocessing, shards.manifest.preprocessing
    if _form(ours) != _form(theirs):
        raise UserError(
            f"The model takes {_form(ours)}, and these shards hold {_form(theirs)}: "
            "build them again with the --size, --planes and --crop of the shards that it trained on."
        )
    if theirs.hpi and card.hpi is not None and card.hpi not in theirs.hpi:
        raise UserError(f"The model reads embryos at {card.hpi:g} hpi: build these shards with that --hpi.")
    hpi = choose_time(shards, card.hpi if theirs.hpi else None)
    expected, found = to_values(ours) | {"hpi": card.hpi}, to_values(theirs) | {"hpi": hpi}
    notes = tuple(
        f"These shards were made with {name} {found[name] or 'unset'}, the model's with {value or 'unset'}."
        for name, value in expected.items()
        if found[name] != value
    )
    return hpi, notes


def shards_for(run: Run, data: str | None) -> Shards:
    """The shards that `--data` names, or else those that `run` trained on."""
    location = data or run.config().data
    if not data and "://" not in location and not Path(location).exists():
        raise UserError(f"{run.folder} trained on {location}, which is gone: name the shards with --data.")
    return open_shards(location)


def labelled_task(card: Card) -> str:
    if card.task is None:
        raise UserError("This model was trained without labels and gives no score: `train --init` from it.")
    return card.task


def _form(stored: Preprocessing) -> str:
    planes = "one plane" if stored.channels == 1 else f"{stored.channels} planes"
    return f"{stored.size} px in {'colour' if stored.colour else planes}"
