"""A sweep's report.html."""

from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.tune import SweepConfig
from embryo_dist.evaluation.metrics import measure
from embryo_dist.reports.page import write_page
from embryo_dist.shards.reading import Shards
from embryo_dist.stats.bootstrap import Estimate, tabulate
from embryo_dist.targets.scores import Scores
from embryo_dist.tune.pages import figures
from embryo_dist.tune.pages.formatting import METRICS, shown
from embryo_dist.tune.pages.statistics import Resampled, lead
from embryo_dist.tune.state import SweepState
from embryo_dist.tune.validation import validation_scores, validations

MOST_COMPARED = 50


def write_sweep_page(
    config: SweepConfig,
    ledger: SweepState,
    table: pd.DataFrame,
    values: dict[int, dict[str, Any]],
    shards: Shards,
    notes: list[str],
) -> str:
    """Returns its verdict. `table` is trials.csv, best trial first, and `values` each one's options."""
    scored = table[table["score"].notna()]
    numbers: list[int] = scored["trial"].tolist()

    def scores(number: int) -> Scores:
        return validation_scores(ledger.run(number), shards)

    winner = Resampled(scores(numbers[0]))
    compared = numbers[1 : 1 + MOST_COMPARED]
    behind = {number: lead([(winner, Resampled(scores(number)))], "auc") for number in compared}
    columns = {name: [values[number][name] for number in numbers] for name in config.axes}
    kept = [[line for line in validations(ledger.run(number)) if line["kept"]][-1] for number in numbers]
    series = {"AUC": scored["score"].tolist(), "Accuracy": [line["val_accuracy"] for line in kept]}
    pruned = (scored["status"] == "pruned").tolist()
    names = {number: f"{'pruned ' * cut}trial {number}" for number, cut in zip(numbers, pruned, strict=True)}
    verdict = _verdict({names[number]: found for number, found in behind.items()})
    write_page(
        Path(__file__).with_name("sweep.html"),
        config.out / "report.html",
        shards.manifest,
        notes=notes,
        task=winner.scores.target.name,
        search=config.search,
        counts=table["status"].value_counts().to_dict(),
        verdict=verdict,
        best=numbers[0],
        winner=measure(winner.scores),
        chosen={name: shown(values[numbers[0]][name]) for name in config.axes},
        responses=columns and figures.responses(columns, series, pruned),
        parallel=len(columns) > 1 and figures.parallel_coordinates(columns, series["AUC"]),
        heads=[
            (f"{row.head}, {names[row.trial]}", measure(scores(row.trial)))
            for row in scored.drop_duplicates("head").itertuples()
            if "head" in config.axes
        ],
        titles={name: winner.scores.target.titles[name] for name in METRICS},
        trials=[
            {
                **row,
                "options": [shown(values[row["trial"]][name]) for name in config.axes],
                "behind": row["trial"] in behind and tabulate({"auc": behind[row["trial"]]}),
            }
            for row in table.to_dict("records")
        ],
    )
    return verdict


def _verdict(behind: dict[str, Estimate]) -> str:
    """`behind` holds the winner's lead over the next trials, the runner-up first."""
    if not behind:
        return "Only one trial has a score, so there is no lead to judge."
    second, found = next(iter(behind.items()))
    if found.interval is None:
        return f"The lead over {second} cannot be set against the noise ({found.reason})."
    low, high = found.interval
    close = sum(bool(each.interval and each.interval[0] <= 0) for each in behind.values())
    return (
        f"The lead over {second} is {found.value:+.3f} AUC (95% interval {low:+.3f} to {high:+.3f}), "
        f"which {'exceeds' if low > 0 else 'is within'} the noise of the validation split. "
        f"Trials that cannot be told from the winner: {close} of the next {len(behind)}."
    )
