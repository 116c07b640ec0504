"""Carry earlier shards' samples and rejections into a new build, and never an embryo twice."""

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.ingest.labels.metadata import owners
from embryo_dist.ingest.labels.table import IDENTITY
from embryo_dist.ingest.staging import NUMERIC
from embryo_dist.shards.copies import group_copies, listed_hashes, listed_phashes
from embryo_dist.shards.reading import Shards

ALREADY_STORED = "already in the old shards under another id"
_MOMENT = ["embryo", "hpi"]


def old_samples(old: Shards, columns: pd.Index) -> pd.DataFrame:
    """The old samples as the staging database would list them, with `stored` as -1 - their row."""
    earlier = old.samples.assign(stored=-1 - np.arange(len(old.samples)), clipped=False, grey=False)
    earlier["phash"] = listed_phashes(old, np.arange(len(earlier)))
    if "label" in earlier:
        changes = earlier.groupby(owners(earlier))["label"].transform("nunique") > 1
        earlier["frame_label"] = earlier["label"].where(changes, "")
    earlier = earlier.reindex(columns=columns, fill_value="")
    return earlier.assign(**{name: pd.to_numeric(earlier[name]).astype(float) for name in NUMERIC})


def with_old_samples(
    samples: pd.DataFrame, earlier: pd.DataFrame, metadata: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, str]]:
    """The old samples and the new, the metadata for them, and the old id of each embryo that has a new one.

    Embryos are known by their images, since ids change: a folder is renamed, or a name comes to need its
    patient in front. Any other copy of an old sample names that one in `copy_of`.
    """
    both = pd.concat([earlier, samples] if len(samples) else [earlier], ignore_index=True)
    both["image"] = group_copies(listed_hashes(both))
    old, new = both[: len(earlier)], both[len(earlier) :]
    same_id = new.merge(old, on=_MOMENT)
    if len(changed := same_id[same_id["image_x"] != same_id["image_y"]]):
        raise UserError(
            f"The old shards already have an embryo {changed['embryo'].iloc[0]}, with other images: "
            "give the new one another id, or build without --extend."
        )
    unknown = new[~new["embryo"].isin(old["embryo"])].reset_index()
    copies = unknown.merge(old.drop_duplicates(["image", "hpi"]), on=["image", "hpi"], suffixes=("", "_old"))
    renamed = _renamed(copies[~copies["embryo_old"].isin(new["embryo"])], metadata)
    copies = copies[~copies["embryo"].isin(renamed)].set_index("index")
    both["copy_of"] = copies["embryo_old"].reindex(both.index, fill_value="")
    both["embryo"] = both["embryo"].map(lambda name: renamed.get(name, name))

    # The old pixels stay, unless a centre has been given since: its confidence is 1.
    both["frame_label"] = both.groupby(_MOMENT, dropna=False)["frame_label"].transform("last")
    corrected = (both["confidence"] == 1) & (both["stored"] >= 0)
    both = pd.concat([both[corrected], both[~corrected]]).drop_duplicates(_MOMENT, ignore_index=True)

    labels = metadata.loc[list(renamed), metadata.columns.difference(IDENTITY)].rename(index=renamed)
    metadata = metadata.copy()
    metadata.update(labels.where(labels != ""))
    return both.drop(columns="image"), metadata, renamed


def _renamed(copies: pd.DataFrame, metadata: pd.DataFrame) -> dict[str, str]:
    """New ids that stand, one for one, for old embryos of the same patient."""
    pairs = copies.loc[copies["slide"] == "", ["embryo", "embryo_old"]].drop_duplicates()
    pairs = pairs[pairs["embryo"].map(metadata["patient"]) == pairs["embryo_old"].map(metadata["patient"])]
    pairs = pairs[~pairs["embryo"].duplicated(keep=False) & ~pairs["embryo_old"].duplicated(keep=False)]
    return dict(pairs.itertuples(index=False))


def with_old_rejections(rejections: pd.DataFrame, samples: pd.DataFrame, old: Shards) -> pd.DataFrame:
    """What neither build could use. A rejection is void once there is a sample for it."""
    earlier = old.rejected()
    earlier = earlier.assign(hpi=pd.to_numeric(earlier["hpi"]).astype(float))
    earlier = earlier[~earlier["embryo"].isin(rejections["embryo"])]
    both = pd.concat([rejections, earlier], ignore_index=True)
    at_a_time = both[_MOMENT].merge(samples[_MOMENT], how="left", indicator=True)["_merge"] == "both"
    has_samples = both["embryo"].isin(samples["embryo"]) | both["embryo"].isin(samples.get("slide", []))
    at_any = both["hpi"].isna() & has_samples & (both.index >= len(rejections))
    return both[~(at_a_time | at_any)]
