"""A study's tables, as tables.csv and as report.html."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.schema import to_values
from embryo_dist.config.tune import StudyConfig, Table
from embryo_dist.evaluation.results import read_scores
from embryo_dist.evaluation.selection import select
from embryo_dist.reports import figures as report_figures
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.page import write_page
from embryo_dist.runs import Run, find_model
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.stats.bootstrap import Estimate, tabulate
from embryo_dist.tables import write_table
from embryo_dist.targets.multiclass import Multiclass
from embryo_dist.targets.scores import Scores
from embryo_dist.tune.pages.figures import curve
from embryo_dist.tune.pages.formatting import METRICS, shown
from embryo_dist.tune.pages.statistics import Resampled, lead
from embryo_dist.tune.validation import validation_scores


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    options: dict[str, Any]
    """The values, as trained, of the options that the table goes by."""
    run: Run
    """Of the first seed."""
    seeds: dict[int, Resampled]

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {shown(value)}" for name, value in self.options.items())

    @property
    def scores(self) -> Scores:
        """Of the first seed."""
        return next(iter(self.seeds.values())).scores

    @property
    def task(self) -> str:
        hpi = self.run.config().hpi
        return f"{self.scores.target.name}{'' if hpi is None else f' at {hpi:g} hpi'}"

    def summary(self, metric: str) -> dict[str, float]:
        """NaN where the metric is undefined in any seed: a mean of the rest would flatter it."""
        values = pd.Series([each.draws[metric][0] for each in self.seeds.values()])
        return {
            "mean": values.mean(skipna=False),
            "sd": values.std(skipna=False),
            "se": values.sem(skipna=False),
        }

    def minus(self, other: "Row") -> dict[str, Estimate]:
        pairs = [(ours, other.seeds[seed]) for seed, ours in self.seeds.items() if seed in other.seeds]
        return {metric: lead(pairs, metric) for metric in METRICS}


def write_tables(
    config: StudyConfig, runs: Mapping[tuple[str, int], Run], failed: pd.DataFrame, notes: list[str]
) -> pd.DataFrame:
    """`runs` are those that are done, by name and seed."""
    shards, records, sections = open_shards(config.data), [], []
    for title, table in config.tables.items():
        if not (rows := _rows(config, table, runs, shards)):
            continue
        differences, firsts = [], {row: group[0] for group in _groups(rows) for row in group}
        for row in rows:
            first = firsts[row]
            leads = {} if first is row else row.minus(first)
            if leads:
                differences.append((f"{row.name} minus {first.name}", tabulate(leads)))
            for metric in METRICS:
                found = leads.get(metric, Estimate(None))
                low, high = found.interval or (None, None)
                records.append({
                    "table": title, "split": table.split, "run": row.name, "options": row.label,
                    "metric": metric, "seeds": len(row.seeds), **row.summary(metric),
                    "against": first.name if leads else "",
                    "difference": found.value, "low": low, "high": high,
                })  # fmt: skip
        sections.append(
            {
                "title": title,
                "table": table,
                "rows": rows,
                "tasks": list(dict.fromkeys(row.task for row in rows)),
                "differences": differences,
                **_figures(table, rows, shards),
            }
        )
    tables = pd.DataFrame(records)
    write_table(tables, config.out / "tables.csv")
    write_page(
        Path(__file__).with_name("study.html"),
        config.out / "report.html",
        shards.manifest,
        notes=notes,
        seeds=len(config.repeats),
        folds=len({repeat.get("fold") for repeat in config.repeats}),
        sections=sections,
        titles={name: Multiclass.titles[name] for name in METRICS},
        left_out=config.left_out,
        failed=failed.to_dict("records"),
        shown=shown,
    )
    return tables


def _rows(
    config: StudyConfig, table: Table, runs: Mapping[tuple[str, int], Run], shards: Shards
) -> list[Row]:
    rows: dict[Run, Row] = {}
    for name in table.runs:
        if not (seeds := {seed: run for (named, seed), run in runs.items() if named == name}):
            continue
        first = next(iter(seeds.values()))
        trained = to_values(first.config())
        trained["init"] = config.parent(name) or (trained["init"] and Path(trained["init"]).name)
        scores = {
            seed: Resampled(
                read_scores(run, "test")[0] if table.split == "test" else validation_scores(run, shards)
            )
            for seed, run in seeds.items()
        }
        rows.setdefault(first, Row(name, {option: trained[option] for option in table.by}, first, scores))
    return list(rows.values())


def _groups(rows: list[Row]) -> list[list[Row]]:
    """Rows that differ only in their last option."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(repr(list(row.options.values())[:-1]), []).append(row)
    return list(groups.values())


def _figures(table: Table, rows: list[Row], shards: Shards) -> dict[str, Any]:
    """The curves take in every seed; the rest are of the first."""
    drawn: dict[str, Any] = {"curves": [], "rocs": [], "maps": [], "galleries": []}
    for group in _groups(rows):
        where = "".join(f", {name} {shown(value)}" for name, value in list(group[0].options.items())[:-1])
        if "curve" in table.figures:
            series = {
                Multiclass.titles[metric]: tuple(
                    [row.summary(metric)[what] for row in group] for what in ("mean", table.spread)
                )
                for metric in ("auc", "accuracy")
            }
            values = [row.options[table.by[-1]] for row in group]
            drawn["curves"].append((curve(table.by[-1], values, series), where))  # type: ignore[arg-type]
        if "roc" in table.figures:
            scores = {row.name: row.scores for row in group}
            drawn["rocs"].append((report_figures.roc(scores), where))
    for row in rows if {"tsne", "gradcam"} & set(table.figures) else ():
        inputs = gather_inputs(select([find_model(row.run.folder)], shards)[0])
        if "tsne" in table.figures:
            drawn["maps"].append((report_figures.tsne(inputs.test[0], inputs.features), row))
        if "gradcam" in table.figures:
            cases = [
                report_figures.gallery(inputs.model, shards, inputs.test[0], right=right)
                for right in (True, False)
            ]
            drawn["galleries"].append((*cases, row))
    return drawn
