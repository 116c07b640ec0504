"""Train a list of runs on the pool, each after the run that it starts from."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from embryo_dist.files import write_text
from embryo_dist.runs import Run
from embryo_dist.terminal import Progress, counted, say
from embryo_dist.tune.pool import Pool, run_trials
from embryo_dist.tune.trial import ENCODER_TRAINED, Trial


def train_all(pool: Pool, trials: list[Trial]) -> dict[Path, str]:
    """Train those that are not done. Returns why each run that failed did, by its folder."""
    waiting = [trial for trial in trials if not trial.done]
    unfinished = {trial.config.out for trial in waiting}
    causes: dict[Path, str] = {}
    if not waiting:
        say(f"all {len(trials)} runs are already done")
        return causes
    done = len(trials) - len(waiting)
    say(f"resuming: {done} of {len(trials)} runs are done" if done else counted(len(trials), "run"))

    def ready() -> Iterator[Trial | None]:
        while waiting:
            trial = next((trial for trial in waiting if trial.config.init not in unfinished), None)
            if trial:
                waiting.remove(trial)
                if trial.config.init in causes:
                    causes[trial.config.out] = "The run that it starts from failed."
                    unfinished.remove(trial.config.out)
                    continue
                say(f"{trial.title} starts")
            yield trial

    with (
        closing(run_trials(pool, ready(), len(waiting))) as outcomes,
        Progress("runs ended", len(trials), done) as progress,
    ):
        for outcome in (each for each in outcomes if each.status != "running"):
            folder = outcome.trial.config.out
            unfinished.remove(folder)
            if outcome.status == "failed":
                causes[folder] = outcome.cause
            elif outcome.trial.encoder_only:
                write_text(folder / ENCODER_TRAINED, "")
                # The last checkpoint is the kept encoder alone, from which a later table can finish the run.
                for superseded in sorted(Run(folder).checkpoints.glob("*"))[:-1]:
                    superseded.unlink()
            say(f"{outcome.trial.title} {outcome.status}{outcome.cause and ': '}{outcome.cause}")
            progress.advance()
    return causes
