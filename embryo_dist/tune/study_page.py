"""A study's tables, as tables.csv and as report.html."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from embryo_dist.config.schema import to_values
from embryo_dist.config.tune import StudyConfig, Table
from embryo_dist.evaluation import figures as report_figures
from embryo_dist.evaluation.bootstrap import Estimate, tabulate
from embryo_dist.evaluation.evidence import gather_evidence
from embryo_dist.evaluation.metrics import TITLES
from embryo_dist.evaluation.page import write_page
from embryo_dist.evaluation.scores import read_scores
from embryo_dist.runs import Run
from embryo_dist.shards.manifest import Manifest
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import write_table
from embryo_dist.tune.figures import curve
from embryo_dist.tune.statistics import Resampled, lead
from embryo_dist.tune.validation import validation_scores
from embryo_dist.tune.words import METRICS, shown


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
    config: StudyConfig, runs: Mapping[tuple[str, int], Run], failed: pd.DataFrame, manifest: Manifest
) -> pd.DataFrame:
    """`runs` are those that are done, by name and seed."""
    records, sections = [], []
    for title, table in config.tables.items():
        if not (rows := _rows(config, table, runs)):
            continue
        differences = []
        for row in rows:
            first = next(each for each in rows if _group(each) == _group(row))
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
                "differences": differences,
                **_figures(table, rows),
            }
        )
    tables = pd.DataFrame(records)
    write_table(tables, config.out / "tables.csv")
    write_page(
        Path(__file__).with_name("study.html"),
        config.out / "report.html",
        manifest=manifest,
        seeds=len(config.repeats),
        sections=sections,
        titles={name: TITLES[name] for name in METRICS},
        left_out=[name for name in config.runs if name not in config.kept],
        failed=failed.to_dict("records"),
        shown=shown,
    )
    return tables


def _rows(config: StudyConfig, table: Table, runs: Mapping[tuple[str, int], Run]) -> list[Row]:
    rows: dict[Run, Row] = {}
    for name in table.runs:
        if not (seeds := {seed: run for (named, seed), run in runs.items() if named == name}):
            continue
        first = next(iter(seeds.values()))
        trained = to_values(first.config())
        trained["init"] = config.parent(name) or (trained["init"] and Path(trained["init"]).name)
        scores = {
            seed: Resampled(read_scores(run, "test") if table.split == "test" else validation_scores(run))
            for seed, run in seeds.items()
        }
        rows.setdefault(first, Row(name, {option: trained[option] for option in table.by}, first, scores))
    return list(rows.values())


def _group(row: Row) -> list[Any]:
    return list(row.options.values())[:-1]


def _figures(table: Table, rows: list[Row]) -> dict[str, Any]:
    """The curves take in every seed; the rest are of the first."""
    drawn: dict[str, Any] = {"curves": [], "rocs": [], "maps": [], "galleries": []}
    for group in {
        repr(_group(row)): [each for each in rows if _group(each) == _group(row)] for row in rows
    }.values():
        where = "".join(f", {name} {shown(value)}" for name, value in list(group[0].options.items())[:-1])
        if "curve" in table.figures:
            series = {
                TITLES[metric]: tuple(
                    [row.summary(metric)[what] for row in group] for what in ("mean", table.spread)
                )
                for metric in ("auc", "accuracy")
            }
            values = [row.options[table.by[-1]] for row in group]
            drawn["curves"].append((curve(table.by[-1], values, series), where))  # type: ignore[arg-type]
        if "roc" in table.figures:
            scores = {row.name: next(iter(row.seeds.values())).scores for row in group}
            drawn["rocs"].append((report_figures.roc(scores), where))
    for row in rows if {"tsne", "gradcam"} & set(table.figures) else ():
        shards = open_shards(row.run.config().data)
        evidence = gather_evidence(row.run, shards)
        if "tsne" in table.figures:
            drawn["maps"].append((report_figures.tsne(evidence.test, evidence.features), row))
        if "gradcam" in table.figures:
            cases = [
                report_figures.gallery(evidence.model, shards, evidence.test, right=right)
                for right in (True, False)
            ]
            drawn["galleries"].append((*cases, row))
    return drawn
