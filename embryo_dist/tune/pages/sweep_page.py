"""A sweep's report.html."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.sweep import SweepConfig
from embryo_dist.reports.page import write_page
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Estimate, tabulate
from embryo_dist.tune.pages import figures
from embryo_dist.tune.pages.formatting import shown
from embryo_dist.tune.pages.statistics import MEAN, Resampled, lead
from embryo_dist.tune.state import SweepState
from embryo_dist.tune.validation import validation_scores, validations

MOST_COMPARED = 50


def write_sweep_page(
    config: SweepConfig,
    state: SweepState,
    table: pd.DataFrame,
    values: dict[int, dict[str, Any]],
    shards: Shards,
    notes: list[str],
) -> str:
    """Returns its verdict. `table` is trials.csv, best trial first, and `values` each one's options."""
    scored = table[table["score"].notna()]
    numbers: list[int] = scored["trial"].tolist()

    def scores(number: int) -> Resampled:
        return Resampled(validation_scores(state.run(number), shards), as_ranked=True)

    winner = scores(numbers[0])
    title = "mean score" if winner.metric == MEAN else winner.titles[winner.metric]
    compared = numbers[1 : 1 + MOST_COMPARED]
    behind = {number: lead([(winner, scores(number))], winner.metric) for number in compared}
    columns = {name: [values[number][name] for number in numbers] for name in config.axes}
    kept = [[line for line in validations(state.run(number)) if line["kept"]][-1] for number in numbers]
    series = {title: scored["score"].tolist()}
    if "accuracy" in winner.titles:
        series["Accuracy"] = [line["val_accuracy"] for line in kept]
    pruned = (scored["status"] == "pruned").tolist()
    names = {number: f"{'pruned ' * cut}trial {number}" for number, cut in zip(numbers, pruned, strict=True)}
    verdict = _verdict({names[number]: found for number, found in behind.items()}, title)
    write_page(
        Path(__file__).with_name("sweep.html"),
        config.out / "report.html",
        shards.manifest,
        notes=notes,
        task=winner.task,
        metric=winner.metric,
        metric_title=title,
        search=config.search,
        counts=table["status"].value_counts().to_dict(),
        verdict=verdict,
        best=numbers[0],
        winner=winner.measure(),
        chosen={name: shown(values[numbers[0]][name]) for name in config.axes},
        responses=columns and figures.responses(columns, series, pruned),
        parallel=len(columns) > 1 and figures.parallel_coordinates(columns, series[title]),
        heads=[
            (f"{row.head}, {names[row.trial]}", scores(row.trial).measure())
            for row in scored.drop_duplicates("head").itertuples()
            if "head" in config.axes
        ],
        titles=winner.titles,
        trials=[
            {
                **row,
                "options": [shown(values[row["trial"]][name]) for name in config.axes],
                "behind": row["trial"] in behind and tabulate({"lead": behind[row["trial"]]}),
            }
            for row in table.to_dict("records")
        ],
    )
    return verdict


def _verdict(behind: dict[str, Estimate], title: str) -> str:
    """`behind` holds the winner's lead over the next trials, the runner-up first."""
    if not behind:
        return "Only one trial has a score, so there is no lead to judge."
    second, found = next(iter(behind.items()))
    if found.interval is None:
        return f"The lead over {second} cannot be set against the noise ({found.reason})."
    low, high = found.interval
    close = sum(bool(each.interval and each.interval[0] <= 0) for each in behind.values())
    return (
        f"The lead over {second} is {found.value:+.3f} {title} (95% interval {low:+.3f} to {high:+.3f}), "
        f"which {'exceeds' if low > 0 else 'is within'} the noise of the validation split. "
        f"Trials that cannot be told from the winner: {close} of the next {len(behind)}."
    )
