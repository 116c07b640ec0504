"""A study's tables, as tables.csv and as report.html."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embryo_dist.config.schema import to_values
from embryo_dist.config.study import StudyConfig, Table
from embryo_dist.evaluation.results import read_scores
from embryo_dist.evaluation.selection import select
from embryo_dist.reports import figures as report_figures
from embryo_dist.reports.gallery import CASES, gallery
from embryo_dist.reports.inputs import gather_inputs
from embryo_dist.reports.page import write_page
from embryo_dist.runs import Run, find_model
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.stats.bootstrap import Estimate, tabulate
from embryo_dist.tables import write_table
from embryo_dist.tune.pages.figures import curve
from embryo_dist.tune.pages.formatting import shown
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
    def first(self) -> Resampled:
        """The first seed."""
        return next(iter(self.seeds.values()))

    @property
    def task(self) -> str:
        hpi = self.run.config().hpi
        return f"{self.first.task}{'' if hpi is None else f' at {hpi:g} hpi'}"

    def summary(self, metric: str) -> dict[str, float]:
        """NaN where the metric is undefined in any seed: a mean of the rest would flatter it."""
        values = pd.Series([each.draws.get(metric, [np.nan])[0] for each in self.seeds.values()])
        return {
            "mean": values.mean(skipna=False),
            "sd": values.std(skipna=False),
            "se": values.sem(skipna=False),
        }

    def minus(self, other: "Row", metrics: Iterable[str]) -> dict[str, Estimate]:
        pairs = [(ours, other.seeds[seed]) for seed, ours in self.seeds.items() if seed in other.seeds]
        return {metric: lead(pairs, metric) for metric in metrics}


def write_tables(
    config: StudyConfig, runs: Mapping[tuple[str, int], Run], failed: pd.DataFrame, notes: list[str]
) -> pd.DataFrame:
    """`runs` are those that are done, by name and seed."""
    shards, records, sections = open_shards(config.data), [], []
    for title, table in config.tables.items():
        if not (rows := _rows(config, table, runs, shards)):
            continue
        titles = {name: title for row in rows for name, title in row.first.titles.items()}
        differences, firsts = [], {row: group[0] for group in _groups(rows) for row in group}
        for row in rows:
            first = firsts[row]
            leads = {} if first is row else row.minus(first, titles)
            if leads:
                differences.append((f"{row.name} minus {first.name}", tabulate(leads)))
            for metric in titles:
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
                "titles": titles,
                "tasks": list(dict.fromkeys(row.task for row in rows)),
                "several": any(len(row.first.each) > 1 for row in rows),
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
                read_scores(run, "test") if table.split == "test" else validation_scores(run, shards)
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
        titles = group[0].first.titles
        if "curve" in table.figures:
            series = {
                titles[metric]: tuple(
                    [row.summary(metric)[what] for row in group] for what in ("mean", table.spread)
                )
                for metric in (group[0].first.metric, "accuracy")
                if metric in titles
            }
            values = [row.options[table.by[-1]] for row in group]
            drawn["curves"].append((curve(table.by[-1], values, series), where))  # type: ignore[arg-type]
        if "roc" in table.figures:
            scores = {row.name: row.first.scores for row in group if row.first.scores.target.positive}
            drawn["rocs"] += [(report_figures.roc(scores), where)] if scores else []
    for row in rows if {"tsne", "gradcam"} & set(table.figures) else ():
        inputs = gather_inputs(select([find_model(row.run.folder)], shards))
        if "tsne" in table.figures and inputs.features is not None:
            drawn["maps"].append((report_figures.tsne(inputs.test[0], inputs.features), row))
        if "gradcam" in table.figures:
            cases = [gallery(inputs, 0, CASES, right=right) for right in (True, False)]
            drawn["galleries"].append((*cases, row))
    return drawn
