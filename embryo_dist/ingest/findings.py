"""What a build tells the user. Files name embryos; the terminal, which may be a log, only counts them."""

import itertools
from pathlib import Path

import pandas as pd

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.shards.copies import group_copies, listed_hashes
from embryo_dist.shards.manifest import SPLITS
from embryo_dist.shards.splitting import MOST_CLASSES
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say


def announce(wanted: Preprocessing, embryos: int) -> None:
    planes = ", ".join(f"{plane:g}" for plane in wanted.planes)
    hours = [f"{hour:g}" for hour in wanted.hpi]
    times = ", ".join(hours) if len(hours) <= 4 else f"{len(hours)} times from {hours[0]} to {hours[-1]}"
    parts = [counted(embryos, "slide" if wanted.tiling else "embryo"), f"{wanted.size} px"]
    parts += [f"{times} hpi, within {wanted.tolerance:g} h"] * bool(hours)
    parts += [f"focal planes {planes}"] * (len(wanted.planes) > 1)
    say("; ".join(parts))


def write_duplicates(samples: pd.DataFrame, labels: list[str], path: Path) -> None:
    """List copies of an image under different ids, with the labels on which they disagree."""
    # Copies go by the digest of the first of them.
    repeated = samples.assign(digest=samples["digest"].array[group_copies(listed_hashes(samples))])
    repeated = repeated[repeated["digest"].duplicated(keep=False)].sort_values("embryo", kind="stable")
    repeated = repeated[repeated.groupby("digest")["embryo"].transform("nunique") > 1]
    if repeated.empty:
        path.unlink(missing_ok=True)
        return
    copies = repeated.where(repeated != "").groupby(repeated["digest"])
    differs = pd.DataFrame({name: copies[name].transform("nunique") > 1 for name in labels}, repeated.index)
    conflicts = ["; ".join(itertools.compress(labels, row)) for row in differs.to_numpy()]
    table = repeated.assign(conflicting=conflicts).sort_values("digest", kind="stable")
    write_table(table[["digest", "embryo", "hpi", "split", "conflicting", *labels]], path)
    say(
        f"{len(table):,} samples have a copy under another id, and share its split; "
        f"{sum(map(bool, conflicts)):,} of them have conflicting labels. See {path.name}."
    )


def summarise(
    samples: pd.DataFrame, rejections: pd.DataFrame, labels: list[str], stored: Preprocessing
) -> None:
    if stored.channels == 1:
        say("There is one focal plane, so each sample has one channel.")
    if clipped := int(samples["clipped"].sum()):
        say(f"The window clips the embryo in {counted(clipped, 'sample')}: see --crop-size.")
    for reason, count in rejections["reason"].value_counts().sort_index().items():
        say(f"Left out {count:,}: {reason}. See rejected.csv.")
    for split in SPLITS:
        within = samples["split"] == split
        patients = samples["patient"][within].nunique()
        say(f"{split}: {counted(within.sum(), 'sample')} of {counted(patients, 'patient')}")
    for name in labels:
        classes = samples.loc[samples[name] != "", [name, "split"]].drop_duplicates()
        count, held = classes[name].nunique(), classes["split"].value_counts()
        short = [split for split in SPLITS if held.get(split, 0) < count]
        if count <= MOST_CLASSES and short:
            say(f"Column {name} lacks a class in {' and '.join(short)}.")


def why_nothing(rejections: pd.DataFrame, listing: Path) -> str:
    reason = rejections["reason"].value_counts().idxmax()
    first = rejections[rejections["reason"] == reason].iloc[0]
    example = ": ".join(filter(None, [first["embryo"], first["detail"]]))
    return f"Every embryo was left out, most often for this reason: {reason} ({example}); see {listing}."
