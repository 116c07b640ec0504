"""`sweep`: search the options of `train`, on validation alone."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pandas as pd

from embryo_dist.config.schema import flag, to_values, to_yaml
from embryo_dist.config.sweep import RECIPE, Range, SweepConfig
from embryo_dist.config.training import TrainConfig
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.outputs import SWEEP, check_output
from embryo_dist.tables import write_table
from embryo_dist.terminal import Progress, counted, say
from embryo_dist.training.plan import Plan, plan
from embryo_dist.training.train import best_score
from embryo_dist.tune.pages.formatting import shown
from embryo_dist.tune.pages.sweep_page import write_sweep_page
from embryo_dist.tune.pool import Pool, run_trials
from embryo_dist.tune.start import check_resumable, keeping_positive, run_on_head
from embryo_dist.tune.state import Entry, SweepState
from embryo_dist.tune.trial import Pruning, Trial
from embryo_dist.tune.validation import reports, validations

ALWAYS_LISTED = ("temperature", "head", "unfreeze")
Row = dict[str, Any]


def sweep(config: SweepConfig) -> pd.DataFrame:
    """Run a sweep, or carry on with it. Returns trials.csv, best trial first."""
    return run_on_head(config, SWEEP, check_sweep, _sweep)


def check_sweep(config: SweepConfig) -> list[Plan]:
    """Find its mistakes, fetch its weights, and write nothing. Returns the plans of `config.samples()`."""
    check_output(SWEEP, config.out, [config.data])
    samples = [keeping_positive(sample, config.out / "trials") for sample in config.samples()]
    plans = [_rankable(plan(sample, ranks=sample.devices)) for sample in samples]
    state = SweepState.open(config, plans[0].shards.fingerprint)
    # Trials that differ only in real numbers have the same defaults, so one stands for them all.
    one_of_each = {
        repr([value for value in entry.values.values() if not isinstance(value, float)]): number
        for number, entry in enumerate(state.trials, 1)
        if state.run(number).config_file.exists()
    }
    for number in one_of_each.values():
        check_resumable(_training(config, state, number))
    return plans


def _sweep(config: SweepConfig, pool: Pool) -> pd.DataFrame:
    state = SweepState.open(config, pool.plans[0].shards.fingerprint)
    _search(config, state, pool)
    _drop_checkpoints(state)  # A pruned trial's ranks train on for a moment, and may have saved again.
    return _finalize(config, state, pool)


def _training(config: SweepConfig, state: SweepState, number: int) -> TrainConfig:
    values = state.defaults | {"wandb_group": state.group} | config.fixed | state.trials[number - 1].values
    options = config.training(values | {"out": state.run(number).folder})
    return keeping_positive(options, options.out.parent)


def _drop_checkpoints(state: SweepState) -> None:
    """Those of the trials that have ended: extending the sweep needs only their scores."""
    for number in state.ended:
        shutil.rmtree(state.run(number).checkpoints, ignore_errors=True)


def _rankable(job: Plan) -> Plan:
    val = job.task.samples(job.task.rows("val")) if job.task else pd.DataFrame()
    if not any(pd.Series(target.labels(val)).nunique() > 1 for target in job.card.targets):
        raise UserError(
            "A sweep ranks trials on validation, which needs labelled embryos of two classes: "
            "label more, or choose another --task."
        )
    return job


def _search(config: SweepConfig, state: SweepState, pool: Pool) -> None:
    ended = state.ended
    total = max(config.count, len(state.trials))
    if len(ended) == total:
        say("this sweep is already done" + (": raise --trials to extend it" if total < config.size else ""))
        return
    _announce(config, total)
    if state.trials:
        say(f"resuming: {len(ended)} of {total} trials are done")
    earlier = [list(reports(state.run(number))) for number in ended]
    epochs = max(each.epochs for each in pool.plans)
    pruning = Pruning(epochs, earlier) if config.prune and epochs > 1 else None
    rows = _rows(config, state)

    def record(number: int, status: str, cause: str = "") -> None:
        entry = state.trials[number - 1]
        entry.status, entry.cause = status, cause
        state.save()
        rows[number] = _row(config, state, number)
        _write_trials(config, rows)

    def trials() -> Iterator[Trial]:
        from embryo_dist.tune.search import propose  # It needs the `tune` extra.

        for number in range(1, total + 1):
            if number > len(state.trials):
                tried = [(entry.values, rows[each]["score"]) for each, entry in enumerate(state.trials, 1)]
                state.trials.append(Entry(propose(config, tried)))
            if not (entry := state.trials[number - 1]).ended:
                record(number, "running")
                say(f"trial {number}/{total} starts: {_described(entry.values)}")
                yield Trial(f"trial {number}/{total}", _training(config, state, number), encoder_only=True)

    with (
        closing(run_trials(pool, trials(), total - len(ended), pruning)) as outcomes,
        Progress("trials ended", total, len(ended)) as progress,
    ):
        for outcome in outcomes:
            number = int(outcome.trial.config.out.name)
            record(number, outcome.status, outcome.cause)
            if outcome.status == "running":
                continue
            _drop_checkpoints(state)
            epoch, score = rows[number]["epochs_run"], rows[number]["score"] or 0
            how = (
                f": {outcome.cause}" if outcome.cause else f" at epoch {epoch}: validation score {score:.3f}"
            )
            say(f"{outcome.trial.title} {outcome.status}{how}")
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


def _row(config: SweepConfig, state: SweepState, number: int) -> Row:
    """A trial's row of trials.csv, with every option."""
    entry, run = state.trials[number - 1], state.run(number)
    history = validations(run)
    # As trained, where that is known: a batch larger than the training split is cut down to it.
    return to_values(run.config() if run.config_file.exists() else config.training(entry.values)) | {
        "trial": number,
        "score": best_score(run) if entry.ended else None,
        "status": entry.status,
        "epochs_run": history[-1]["epoch"] if history else 0,
        "cause": entry.cause,
        "run": str(run.folder.relative_to(config.out)),
    }


def _write_trials(config: SweepConfig, rows: dict[int, Row]) -> pd.DataFrame:
    options = dict.fromkeys([*ALWAYS_LISTED, *config.axes])
    columns = ["trial", *options, "score", "status", "epochs_run", "cause", "run"]
    table = pd.DataFrame(rows.values(), columns=columns).astype({"score": float})
    # Between equal scores, a trial that ran to its end wins over one that was pruned.
    table = table.sort_values(["score", "status", "trial"], ascending=[False, True, True], ignore_index=True)
    write_table(table, config.out / "trials.csv")
    return table


def _rows(config: SweepConfig, state: SweepState) -> dict[int, Row]:
    return {number: _row(config, state, number) for number in range(1, len(state.trials) + 1)}


def _finalize(config: SweepConfig, state: SweepState, pool: Pool) -> pd.DataFrame:
    rows = _rows(config, state)
    table = _write_trials(config, rows)
    if table["score"].isna().all():
        raise UserError(
            f"No trial gave a score, as trials.csv lists. The first: {table['cause'][0] or 'no score.'}"
        )

    winner = int(table["trial"][0])
    values, recipe = state.trials[winner - 1].values, {name: rows[winner][name] for name in RECIPE}
    best = config.training({"devices": config.devices, **values, **recipe, "out": config.out / "best"})
    write_text(config.out / "best.yaml", to_yaml(best))
    verdict = write_sweep_page(config, state, table, rows, pool.plans[0].shards, pool.notes)
    say(f"best: trial {winner} ({_described(values)}), validation score {table['score'][0]:.3f}")
    say(verdict)
    if failed := sum(table["status"] == "failed"):
        say(f"{counted(failed, 'trial')} failed, as trials.csv lists: the same command tries again")
    say(f"wrote trials.csv, report.html and best.yaml in {config.out}")
    say(f"to train the best: embryo-dist train --config {shlex.quote(str(config.out / 'best.yaml'))}")
    return table
