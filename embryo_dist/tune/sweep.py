"""`sweep`: search the options of `train`, on validation alone."""

import shlex
import shutil
import socket
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pandas as pd

from embryo_dist.config.schema import flag, to_values, to_yaml
from embryo_dist.config.training import TrainConfig
from embryo_dist.config.tune import RECIPE, Range, SweepConfig
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.outputs import SWEEP, check_output
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import write_table
from embryo_dist.terminal import Progress, counted, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.train import best_score
from embryo_dist.tune.pages.formatting import shown
from embryo_dist.tune.pages.sweep_page import write_sweep_page
from embryo_dist.tune.pool import run_trials, views_a_compilation
from embryo_dist.tune.start import check_begun, keeping_positive, notes_of, run_on_head
from embryo_dist.tune.state import Entry, SweepState
from embryo_dist.tune.trial import Pruning, Trial
from embryo_dist.tune.validation import reports, validations

ALWAYS_LISTED = ("temperature", "head", "unfreeze")


def sweep(config: SweepConfig) -> pd.DataFrame:
    """Run a sweep, or carry on with it. Returns trials.csv, best trial first."""
    return run_on_head(config, SWEEP, check_sweep, _sweep)


def check_sweep(config: SweepConfig) -> list[Plan]:
    """Find its mistakes, fetch its weights, and write nothing. Returns the plans of `config.samples()`."""
    check_output(SWEEP, config.out, [config.data])
    samples = [keeping_positive(sample, config.out / "trials") for sample in config.samples()]
    plans = [_rankable(plan(sample, ranks=sample.devices)) for sample in samples]
    ledger = SweepState.open(config, plans[0].shards.fingerprint)
    one_of_each_batch = {
        entry.values.get("batch_size"): number
        for number, entry in enumerate(ledger.entries, 1)
        if ledger.run(number).config_file.exists()
    }
    for number in one_of_each_batch.values():
        check_begun(_training(config, ledger, number))
    return plans


def _sweep(config: SweepConfig, plans: list[Plan], followers: list[socket.socket]) -> pd.DataFrame:
    shards = open_shards(config.data)
    ledger = SweepState.open(config, shards.fingerprint)
    _search(config, ledger, followers, plans)
    _drop_checkpoints(ledger)  # A pruned trial's ranks train on for a moment, and may have saved again.
    return _conclude(config, ledger, shards, notes_of(plans))


def _training(config: SweepConfig, ledger: SweepState, number: int) -> TrainConfig:
    values, group = ledger.entries[number - 1].values, config.wandb_group or ledger.group
    options = config.training({"wandb_group": group, **values, "out": ledger.run(number).folder})
    return keeping_positive(options, options.out.parent)


def _drop_checkpoints(ledger: SweepState) -> None:
    """Those of the trials that have ended: extending the sweep needs only their scores."""
    for number in ledger.ended:
        shutil.rmtree(ledger.run(number).checkpoints, ignore_errors=True)


def _rankable(job: Plan) -> Plan:
    if not job.task or len(set(job.task.labels(job.task.rows("val")))) < 2:
        raise UserError(
            "A sweep ranks trials on validation, which needs labelled embryos of two classes: "
            "label more, or choose another --task."
        )
    return job


def _search(
    config: SweepConfig, ledger: SweepState, followers: list[socket.socket], plans: list[Plan]
) -> None:
    ended = ledger.ended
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
                trial = Trial(f"trial {number}/{total}", _training(config, ledger, number))
                say(f"{trial.title} starts: {_described(entry.values)}")
                yield trial

    with (
        closing(run_trials(config, followers, trials(), views, pruning)) as outcomes,
        Progress("trials ended", total, len(ended)) as progress,
    ):
        for outcome in outcomes:
            number = int(outcome.trial.config.out.name)
            entry, run = ledger.entries[number - 1], ledger.run(number)
            entry.status, entry.cause = outcome.status, outcome.cause
            ledger.save()
            _drop_checkpoints(ledger)
            if entry.ended:
                scores[number] = best_score(run)
                reached = f"epoch {validations(run)[-1]['epoch']}: validation AUC {scores[number] or 0:.3f}"
                say(f"{outcome.trial.title} {entry.status} at {reached}")
            else:
                say(f"{outcome.trial.title} failed: {entry.cause}")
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


def _conclude(config: SweepConfig, ledger: SweepState, shards: Shards, notes: list[str]) -> pd.DataFrame:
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
    values, recipe = ledger.entries[winner - 1].values, {name: options[winner][name] for name in RECIPE}
    best = config.training({"devices": config.devices, **values, **recipe, "out": config.out / "best"})
    write_text(config.out / "best.yaml", to_yaml(best))
    verdict = write_sweep_page(config, ledger, table, options, shards, notes)
    say(f"best: trial {winner} ({_described(values)}), validation AUC {table['score'][0]:.3f}")
    say(verdict)
    if failed := sum(table["status"] == "failed"):
        say(f"{counted(failed, 'trial')} failed, as trials.csv lists: the same command tries again")
    say(f"wrote trials.csv, report.html and best.yaml in {config.out}")
    say(f"to train the best: embryo-dist train --config {shlex.quote(str(config.out / 'best.yaml'))}")
    return table
