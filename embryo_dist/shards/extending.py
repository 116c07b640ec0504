"""Carry earlier shards' samples and rejections into a new build."""

import numpy as np
import pandas as pd

from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Shards

_MOMENT = ["embryo", "hpi"]


def with_old_samples(samples: pd.DataFrame, old: Shards) -> pd.DataFrame:
    """Add the old samples that were not cut again. For those, `stored` is -1 - their old row."""
    earlier = old.samples.assign(stored=-1 - np.arange(len(old.samples)), clipped=False, grey=False)
    earlier = earlier.reindex(columns=samples.columns, fill_value="")
    for name in ("x", "y", "frame_hpi", "confidence"):
        earlier[name] = pd.to_numeric(earlier[name]).astype(float)
    if samples.empty:
        return earlier
    both = samples.merge(earlier, on=_MOMENT)
    if len(changed := both[both["digest_x"] != both["digest_y"]]):
        raise UserError(
            f"The old shards already have an embryo {changed['embryo'].iloc[0]}, with other images: "
            "give the new one another id, or build without --extend."
        )
    both = pd.concat([samples, earlier], ignore_index=True)
    # A corrected centre, whose confidence is 1, outlasts a later build that was not given it.
    corrected_first = both.sort_values("confidence", key=lambda confidence: confidence != 1, kind="stable")
    return corrected_first.drop_duplicates(_MOMENT, ignore_index=True)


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
