"""Who is in a build: each embryo's patient, cycle, given split and labels."""

import pandas as pd

from embryo_dist.config.shards import BuildConfig, Grouping, SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Rejection
from embryo_dist.ingest.labels.classes import check_unrecorded, group_grades, inherited
from embryo_dist.ingest.labels.sheets import heading
from embryo_dist.ingest.labels.table import IDENTITY, one_spelling, read_labels, tidy
from embryo_dist.shards.identifiers import loose, nearest_ids
from embryo_dist.shards.reading import Shards


def describe(source: SourceOptions, imaged: pd.DataFrame, also: pd.Index | None = None) -> pd.DataFrame:
    """The label table's rows, filled in from the paths; with no table, what the paths say of `imaged`."""
    label = tidy(imaged["label"]).where(imaged["changes"] == 0, "")
    from_paths = pd.DataFrame({"patient": one_spelling(imaged["patient"]), "label": label})
    from_paths = from_paths.loc[:, (imaged[["patient", "label"]] != "").any()]
    if not source.labels:
        return from_paths
    table = read_labels(
        source.labels, source, set(imaged.index if also is None else imaged.index.union(also))
    )
    for name, said in from_paths.reindex(table.index, fill_value="").items():
        typed = table.get(name, said)
        if name == "label":
            stated = said.mask(table.index.isin(imaged.index[imaged["changes"] == 1]), "several")
            if (clash := (stated != "") & (typed != "") & (stated != typed)).any():
                embryo = clash.idxmax()
                raise UserError(
                    f"Embryo {embryo} has conflicting labels, {stated[embryo]} in its path and "
                    f"{typed[embryo]} in {source.labels}: correct one."
                )
        if name == "patient":  # A blank is the patient whom the table names for the same folder.
            said = typed.where(typed != "").groupby(said.where(said != "")).transform("first").fillna(said)
        table[name] = typed.where(typed != "", said)
    return table.assign(patient=one_spelling(table["patient"])) if "patient" in table else table


def make_metadata(
    config: BuildConfig, imaged: pd.DataFrame, old: Shards | None
) -> tuple[pd.DataFrame, list[Rejection], dict[str, Grouping]]:
    """A row for each described embryo, a rejection for each without images or a row, and the class maps."""
    earlier = _earlier(old) if old else pd.DataFrame(index=imaged.index[:0])
    metadata = describe(config, imaged, earlier.index)
    classes = inherited((old and old.manifest.classes) or {}, config.classes, metadata.columns)
    fresh = {*metadata, *classes}
    # A column that a map replaces holds grades in the new rows alone.
    replaced = {name for name, grouping in classes.items() if name == heading(grouping.column)}
    early = {name: grouping for name, grouping in classes.items() if heading(grouping.column) in replaced}
    readable = {name: early[name] for name in early if heading(early[name].column) in metadata or not old}
    metadata = group_grades(metadata, readable)
    if config.group_by == "embryo":
        # One name under two labels may be one embryo. Old patients stay.
        names = imaged["name"].reindex(metadata.index).fillna(metadata.index.to_series())
        metadata["patient"] = names.where(~metadata.index.isin(earlier.index), "")
    if old:
        metadata = _keep_earlier(metadata, earlier)
        if old.manifest.classes is None:
            check_unrecorded(earlier, metadata, [name for name in earlier if name not in IDENTITY], fresh)
    metadata = group_grades(metadata, {name: classes[name] for name in classes if name not in early})
    known = imaged.index.union(earlier.index)
    no_images, no_row = metadata.index.difference(known), imaged.index.difference(metadata.index)
    if len(no_row) == len(imaged):
        typed = no_images.min() if len(no_images) else metadata.index[0]
        raise UserError(
            f"No embryo in {config.labels} has images (the nearest to {typed} is "
            f"{nearest_ids([typed], no_row)[typed]}): check the ids, and what {{embryo}} takes in --pattern."
        )
    rejections = _unmatched(no_images, no_row if len(no_row) else known, "label with no images")
    rejections += _unmatched(no_row, no_images, "images with no row in the label table")
    metadata["split"] = metadata.get("split", "")
    if "patient" not in metadata:
        raise UserError(
            "No patient is given, so sibling embryos could land in different splits: add a `patient` column "
            "or {patient} in --pattern, or accept that with --group-by embryo."
        )
    blank = metadata.index[metadata["patient"] == ""].intersection(known)
    if old and old.manifest.group_by == "patient" and not config.labels and len(blank) < len(imaged):
        # Such as embryos that the old build left out: any of them could be a test patient's.
        rejections += [Rejection(name, None, "no patient is known", "give --labels") for name in blank]
        metadata = metadata.drop(blank)
    elif len(blank):
        raise UserError(
            f"Embryo {blank.min()} has no patient ({len(blank)} have none): fill in the column, "
            "or use --group-by embryo."
        )
    columns = [name for name in IDENTITY if name in metadata] + sorted(set(metadata) - set(IDENTITY))
    return metadata[columns].sort_index(), rejections, classes


def _unmatched(names: pd.Index, others: pd.Index, reason: str) -> list[Rejection]:
    near = nearest_ids(names, others)
    return [Rejection(name, None, reason, f"nearest match: {near[name]}" if near else "") for name in names]


def owners(samples: pd.DataFrame) -> pd.Series:
    """Each sample's key in the metadata: a tile's slide, or else the embryo."""
    return samples["slide" if "slide" in samples else "embryo"]


def _earlier(old: Shards) -> pd.DataFrame:
    labels = [name for name in old.manifest.labels if name != "mask"]
    columns = [name for name in IDENTITY if name in old.samples] + labels
    return old.samples[columns].groupby(owners(old.samples).rename("embryo")).first()


def _keep_earlier(metadata: pd.DataFrame, earlier: pd.DataFrame) -> pd.DataFrame:
    """New labels replace old ones, blanks too; other rows and columns stay, and so does every split."""
    unsaid = {name: metadata[name].where(metadata[name] != "") for name in IDENTITY if name in metadata}
    merged = metadata.assign(**unsaid).combine_first(earlier).fillna("")
    if (moved := merged["split"][earlier.index] != earlier["split"]).any():
        embryo = moved.idxmax()
        raise UserError(
            f"The table puts embryo {embryo} in {merged.at[embryo, 'split']}, but the old shards have it in "
            f"{earlier.at[embryo, 'split']}: blank its split, or build without --extend."
        )
    spelt = {loose(patient): patient for patient in earlier["patient"]}
    return merged.assign(patient=merged["patient"].map(lambda patient: spelt.get(loose(patient), patient)))
