"""What a build will do, settled and checked before a frame is decoded."""

from dataclasses import dataclass, replace

import pandas as pd

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.shards import BuildConfig
from embryo_dist.shards.frames import Rejection
from embryo_dist.shards.holdout import held_out
from embryo_dist.shards.index import Index
from embryo_dist.shards.reading import Shards
from embryo_dist.shards.resolving import inherit, resolve
from embryo_dist.shards.roster import make_roster
from embryo_dist.shards.splitting import check_given


@dataclass(frozen=True, eq=False)
class Plan:
    config: BuildConfig
    wanted: Preprocessing
    roster: pd.DataFrame
    unmatched: list[Rejection]
    old: Shards | None

    @property
    def holds_out(self) -> bool:
        return bool(self.config.test_where or self.config.test_after)


def make_plan(config: BuildConfig, index: Index, imaged: pd.DataFrame, old: Shards | None) -> Plan:
    if old:
        kept = old.manifest
        config = replace(config, synthetic=config.synthetic or kept.synthetic)
        if not (config.test_where or config.test_after):
            config = replace(config, test_where=kept.test_where, test_after=kept.test_after)
    wanted = inherit(config, index, old.manifest.preprocessing) if old else resolve(config, index)
    roster, unmatched = make_roster(config, imaged, old)
    present = roster.drop([rejection.embryo for rejection in unmatched], errors="ignore")
    check_given(present, present["patient"])
    if config.test_where or config.test_after:
        held = held_out(present, config.test_where, config.test_after)
        roster.loc[held.index[held], "split"] = "test"
    damaged = {rejection.embryo for rejection in index.unreadable}
    unmatched = [rejection for rejection in unmatched if rejection.embryo not in damaged]
    return Plan(config, wanted, roster, index.unreadable + unmatched, old)
