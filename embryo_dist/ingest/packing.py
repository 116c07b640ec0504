"""From the staged samples to finished shards: join the metadata, split, and write."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.ingest import findings
from embryo_dist.ingest.contact_sheet import write_contact_sheet
from embryo_dist.ingest.extending import ALREADY_STORED, old_samples, with_old_rejections, with_old_samples
from embryo_dist.ingest.labels.classes import class_columns
from embryo_dist.ingest.labels.metadata import owners
from embryo_dist.ingest.labels.sheets import heading
from embryo_dist.ingest.labels.table import IDENTITY, tidy
from embryo_dist.ingest.plan import BuildPlan
from embryo_dist.ingest.staging import Staging
from embryo_dist.shards.manifest import REJECTED_COLUMNS
from embryo_dist.shards.reading import Pixels
from embryo_dist.shards.splitting import assign_splits, link_patients
from embryo_dist.shards.writing import shuffled, write_shards
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say


def pack(plan: BuildPlan, staging: Staging) -> None:
    plan, samples, rejections = _gather(plan, staging)
    config, wanted, old = plan.config, plan.wanted, plan.old
    labels = sorted(set(samples) & {*plan.metadata, "mask"} - set(IDENTITY))
    if samples.empty:
        _write_rejections(plan, rejections)
        raise UserError(findings.why_nothing(rejections, config.out / "rejected.csv"))
    samples, left_out = _split(plan, samples, labels)
    rejections = pd.concat([rejections, left_out], ignore_index=True)
    if wanted.colour and not wanted.tiling and samples["grey"].all():
        wanted = replace(wanted, colour=False, channels=1, planes=(0,))

    def read(place: int) -> Pixels:
        if old and place < 0:
            return old.read(np.array([-1 - place]))[0]
        return staging.pixels(place, wanted.size)[..., : wanted.channels]

    _write_rejections(plan, rejections)
    findings.summarise(samples, rejections, labels, wanted)
    findings.write_duplicates(samples, labels, config.out / "duplicates.csv")
    write_contact_sheet(samples, rejections, read, wanted.colour, config.out / "contact_sheet.png")
    places = samples["stored"].to_numpy()
    write_shards(
        samples,
        labels,
        lambda row: read(places[row]),
        config.out,
        synthetic=config.synthetic,
        preprocessing=wanted,
        classes=None if old and old.manifest.classes is None and not config.classes else config.classes,
        group_by=_grouping(plan, samples),
        test_where=config.test_where,
        test_after=config.test_after,
    )


def _gather(plan: BuildPlan, staging: Staging) -> tuple[BuildPlan, pd.DataFrame, pd.DataFrame]:
    """The plan with its final metadata; every sample, with what that says of it; and every rejection."""
    samples = staging.table("samples").assign(copy_of="")
    samples["frame_label"] = _changing_labels(plan, samples)
    unmatched = pd.DataFrame([vars(rejection) for rejection in plan.unmatched], columns=REJECTED_COLUMNS)
    rejections = pd.concat([unmatched.astype({"hpi": float}), staging.table("rejections")], ignore_index=True)
    if old := plan.old:
        earlier = old_samples(old, samples.columns)
        samples, metadata, renamed = with_old_samples(samples, earlier, plan.metadata)
        plan = replace(plan, metadata=metadata)
        rejections["embryo"] = rejections["embryo"].map(lambda name: renamed.get(name, name))
        rejections = with_old_rejections(rejections, samples, old)
        if renamed:
            say(f"The old shards hold {counted(len(renamed), 'embryo')} under another id, which is kept.")
    samples = samples.drop(columns=[name for name in ("slide", "mask") if (samples[name] == "").all()])
    if samples.empty:
        return plan, samples, rejections
    samples = samples.join(plan.metadata.loc[owners(samples)].set_axis(samples.index))
    if (own := samples["frame_label"] != "").any():
        classes = {name: how for name, how in plan.config.classes.items() if heading(how.column) == "label"}
        labelled = pd.DataFrame({"label": samples["frame_label"][own]})
        samples.update(labelled.assign(**class_columns(labelled, classes)))
    return plan, samples, rejections


def _changing_labels(plan: BuildPlan, samples: pd.DataFrame) -> pd.Series:
    """The label of each sample's own frame, where its embryo's label changes from frame to frame."""
    owner = samples["slide"].where(samples["slide"] != "", samples["embryo"])
    return tidy(samples["frame_label"]).where(owner.isin(plan.changing), "")


def _split(plan: BuildPlan, samples: pd.DataFrame, labels: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The samples with their splits, in the order of packing, and those that no split can take."""
    groups = link_patients(samples)
    held, undecided = samples["split"] == "test", samples["split"] == ""
    # A patient on both sides of a hold-out keeps the split that she has, or else her held-out embryos.
    trained_on = groups.isin(groups[~held & ~undecided])
    between = held.where(trained_on, undecided & groups.isin(groups[held]))
    between &= plan.holds_out & (samples["stored"] >= 0)
    copied = samples["copy_of"] != ""
    reason = np.where(copied, ALREADY_STORED, "patient is on both sides of the hold-out")
    left_out = pd.DataFrame(
        {"embryo": owners(samples), "hpi": samples["hpi"], "reason": reason, "detail": samples["copy_of"]}
    )[between | copied]
    samples, groups = samples[~(between | copied)], groups[~(between | copied)]
    split = assign_splits(samples, groups, labels, plan.config.seed, test_is_fixed=plan.holds_out)
    return shuffled(samples.assign(split=split)), left_out.drop_duplicates(["embryo", "hpi", "reason"])


def _grouping(plan: BuildPlan, samples: pd.DataFrame) -> Literal["patient", "embryo"]:
    """Reports warn of a split by embryo, which lasts until the old embryos are given patients."""
    if plan.old and plan.old.manifest.group_by == "embryo":
        pairs = zip(owners(samples), samples["patient"], strict=True)
        if any(f"_{embryo}".endswith(f"_{patient}") for embryo, patient in pairs):
            return "embryo"
    return plan.config.group_by


def _write_rejections(plan: BuildPlan, rejections: pd.DataFrame) -> None:
    labels = plan.metadata.drop(columns="split")  # With the patient, to find an embryo's transfer by.
    known = labels.reindex(rejections["embryo"]).set_axis(rejections.index)
    known = known.fillna(rejections.reindex(columns=labels.columns))  # Old rejections bring their own.
    table = rejections[list(REJECTED_COLUMNS)].join(known).sort_values(["embryo", "hpi"], kind="stable")
    write_table(table, plan.config.out / "rejected.csv")
