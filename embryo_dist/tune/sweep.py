"""`sweep`: search the options of `train`, on validation alone."""

import dataclasses
import socket
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pandas as pd

from embryo_dist.config.schema import flag, to_values, to_yaml
from embryo_dist.config.tune import Range, SweepConfig
from embryo_dist.distributed.launch import on_leading_node
from embryo_dist.errors import UserError
from embryo_dist.files import locked, write_text
from embryo_dist.shards.manifest import Manifest
from embryo_dist.tables import write_table
from embryo_dist.terminal import Progress, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.train import best_score
from embryo_dist.tune import nodes
from embryo_dist.tune.ledger import Entry, Ledger
from embryo_dist.tune.pool import check_start, run_trials, views_a_compilation
from embryo_dist.tune.sweep_page import write_sweep_page
from embryo_dist.tune.trial import Pruning, Trial
from embryo_dist.tune.validation import reports, validations
from embryo_dist.tune.words import counted, shown

ALWAYS_LISTED = ("temperature", "head", "unfreeze")


def sweep(config: SweepConfig) -> pd.DataFrame:
    """Run a sweep, or carry on with it. Returns trials.csv, best trial first."""
    if not on_leading_node():
        nodes.follow(config.out)
        return pd.DataFrame()
    with nodes.followers() as followers:
        check_start(config, "a sweep")
        plans = [_rankable(plan(sample, ranks=sample.devices)) for sample in config.samples()]
        with locked(config.out):
            ledger = Ledger.open(config, plans[0].shards.fingerprint)
            _search(config, ledger, followers, plans)
            return _conclude(config, ledger, plans[0].shards.manifest)


def _rankable(job: Plan) -> Plan:
    if not job.task or len(set(job.task.labels(job.task.rows("val")))) < 2:
        raise UserError(
            "A sweep ranks trials on validation, which needs labelled embryos of two classes: "
            "label more, or choose another --task."
        )
    return job


def _search(config: SweepConfig, ledger: Ledger, followers: list[socket.socket], plans: list[Plan]) -> None:
    ended = [number for number, entry in enumerate(ledger.entries, 1) if entry.ended]
    total = max(config.count, len(ledger.entries))
    if len(ended) == total:
        say("this sweep is already done" + (": raise --trials to extend it" if total < config.size else ""))
        return
    _announce(config, total)
    if ledger.entries:
        say(f"resuming: {len(ended)} of {total} trials are done")
    earlier = [list(reports(ledger.run(number))) for number in ended]
    epochs = max(each.epochs for each in plans)
    pruning = Pruning(epochs, earlier) if config.prune and epochs > 1 else None
    views = views_a_compilation(plans, (total - len(ended)) / (3 if pruning else 1))
    scores = {number: best_score(ledger.run(number)) for number in ended}

    def trials() -> Iterator[Trial]:
        from embryo_dist.tune.search import propose  # It needs the `tune` extra.

        for number in range(1, total + 1):
            if number > len(ledger.entries):
                tried = [(entry.values, scores.get(each)) for each, entry in enumerate(ledger.entries, 1)]
                ledger.entries.append(Entry(propose(config, tried)))
                ledger.save()
            if not (entry := ledger.entries[number - 1]).ended:
                say(f"trial {number}/{total} starts: {_described(entry.values)}")
                group = config.wandb_group or ledger.group
                yield Trial(
                    config.training({"wandb_group": group, **entry.values, "out": ledger.run(number).folder})
                )

    with (
        closing(run_trials(config, followers, trials(), views, pruning)) as outcomes,
        Progress("trials ended", total, len(ended)) as progress,
    ):
        for outcome in outcomes:
            number = int(outcome.trial.config.out.name)
            entry, run = ledger.entries[number - 1], ledger.run(number)
            entry.status, entry.cause = outcome.status, outcome.cause
            ledger.save()
            if entry.ended:
                scores[number] = best_score(run)
                reached = f"epoch {validations(run)[-1]['epoch']}: validation AUC {scores[number] or 0:.3f}"
                say(f"trial {number}/{total} {entry.status} at {reached}")
            else:
                say(f"trial {number}/{total} failed: {entry.cause}")
            progress.advance()


def _announce(config: SweepConfig, total: int) -> None:
    spans = [
        f"{name} from {axis.low:g} to {axis.high:g}"
        if isinstance(axis, Range)
        else f"{name} in {', '.join(map(shown, axis))}"
        for name, axis in config.axes.items()
    ]
    say(f"{config.search} search, {counted(total, 'trial')}: {'; '.join(spans) or 'nothing varies'}")
    for name in (name.replace("-", "_") for name in config.space):
        if name in config.fixed:
            say(f"{name} is not searched: you gave {flag(name)} {shown(config.fixed[name])}")
        elif name not in config.axes:
            say(f"{name} is not searched: --method {config.method} has no use for it")


def _described(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {shown(value)}" for name, value in values.items())


def _conclude(config: SweepConfig, ledger: Ledger, manifest: Manifest) -> pd.DataFrame:
    rows, options = [], {}
    for number, entry in enumerate(ledger.entries, 1):
        run = ledger.run(number)
        # As trained, where that is known: a batch larger than the training split is cut down to it.
        options[number] = to_values(
            run.config() if run.config_file.exists() else config.training(entry.values)
        )
        lines = validations(run)
        rows.append({
            "trial": number,
            **{name: options[number][name] for name in (*ALWAYS_LISTED, *config.axes)},
            "score": best_score(run) if entry.ended else None,
            "status": entry.status,
            "epochs_run": lines[-1]["epoch"] if lines else 0,
            "cause": entry.cause,
            "run": str(run.folder.relative_to(config.out)),
        })  # fmt: skip
    # Between equal scores, a trial that ran to its end wins over one that was pruned.
    table = pd.DataFrame(rows).astype({"score": float})
    table = table.sort_values(["score", "status", "trial"], ascending=[False, True, True], ignore_index=True)
    write_table(table, config.out / "trials.csv")
    if table["score"].isna().all():
        raise UserError(
            f"No trial gave a score, as trials.csv lists. The first: {table['cause'][0] or 'no AUC.'}"
        )

    winner = int(table["trial"][0])
    best = dataclasses.replace(
        ledger.run(winner).config(),
        out=config.out / "best",
        devices=config.devices,
        compile=config.compile,
        wandb_group=config.wandb_group,
    )
    write_text(config.out / "best.yaml", to_yaml(best))
    verdict = write_sweep_page(config, ledger, table, options, manifest)
    chosen = _described(ledger.entries[winner - 1].values)
    say(f"best: trial {winner} ({chosen}), validation AUC {table['score'][0]:.3f}")
    say(verdict)
    if failed := sum(table["status"] == "failed"):
        say(f"{counted(failed, 'trial')} failed, as trials.csv lists: the same command tries again")
    say(f"wrote trials.csv, report.html and best.yaml, for `train --config`, in {config.out}")
    return table
