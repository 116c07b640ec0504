"""The one loop. Methods differ only in the lesson that they give it."""

import math
import time
from collections.abc import Generator

from embryo_dist.config.training import Execution
from embryo_dist.distributed.engine import Tensors
from embryo_dist.distributed.launch import Line
from embryo_dist.errors import Interrupted
from embryo_dist.runs import Run
from embryo_dist.terminal import Progress, say
from embryo_dist.training import checkpoint
from embryo_dist.training.checkpoint import Checkpoint, Standing
from embryo_dist.training.journal import Journal
from embryo_dist.training.learner import Learner
from embryo_dist.training.lesson import Lesson

STEPS_BETWEEN_LINES = 50
SECONDS_BETWEEN_CHECKPOINTS = 300.0


def fit(lesson: Lesson, run: Run, execution: Execution) -> Generator[Line, None, Tensors]:
    """Train, from the newest checkpoint if there is one. Yields the metrics; returns the best weights.

    Every rank runs this within `capturable_stream`.
    """
    schedule, world, every = lesson.schedule, lesson.schedule.world, execution.checkpoint_every
    saved = checkpoint.load_newest(run.checkpoints)
    standing, best = (saved.standing, saved.best) if saved else (Standing(), {})
    journal = Journal(run.metrics_file, standing, schedule, lesson.objective.views)
    if saved:
        say(f"resuming from step {standing.step}")
        if standing.done:
            return best
        lesson.network.load_state_dict(saved.weights)
    learner = Learner(lesson, execution)
    if saved:
        learner.resume(saved.moments, standing.step, next(lesson.batches(range(1))))
    del saved

    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    journal.restart_clock()
    with Progress("step", schedule.steps, standing.step) as progress:
        for batch in journal.timed(lesson.batches(range(standing.step, schedule.steps))):
            lr = lesson.lr(standing.step)
            journal.add(learner.step(batch, lr))
            standing.step += 1
            progress.advance(note=journal.note)

            ends_epoch = standing.step % schedule.steps_per_epoch == 0
            if ends_epoch or standing.step % STEPS_BETWEEN_LINES == 0:
                yield journal.step_line({"lr": lr, **lesson.facts})
            if ends_epoch:
                weights = learner.weights()
                score, figures = lesson.validate(weights)
                if kept := _rank_epoch(standing, score):
                    best = {name: tensor.clone() for name, tensor in weights.items()}
                stalled = standing.epochs_since_best >= lesson.patience
                standing.done = stalled or standing.step == schedule.steps
                yield journal.validation_line(figures, kept)

            stop, overdue = world.anywhere(world.stop.is_set(), time.monotonic() > next_save)
            due = standing.step % every == 0 if every else overdue
            if due or stop or standing.done:
                journal.settle()
                began = time.monotonic()
                state = ({}, {}) if standing.done else (learner.weights(), learner.moments())
                if world.leads:
                    checkpoint.save(Checkpoint(standing, *state, best), run.checkpoints)
                world.barrier()  # No rank stops, and so ends the job, before the file is whole.
                repaid = 100 * (time.monotonic() - began)  # Saving gets a hundredth of the run at most.
                next_save = time.monotonic() + max(SECONDS_BETWEEN_CHECKPOINTS, repaid)
            if stop:
                raise Interrupted(f"Stopped at step {standing.step}, and saved: the same command carries on.")
            if standing.done:
                break
    if standing.step < schedule.steps:
        say(f"stopping early: validation has not improved for {lesson.patience} epochs")
    return best


def _rank_epoch(standing: Standing, score: float | None) -> bool:
    """Whether this epoch is the one to keep. A tie goes to the longer training, but is no improvement."""
    if score is None:
        return True
    record = -math.inf if standing.best_score is None else standing.best_score
    standing.best_score = max(score, record)
    standing.epochs_since_best = 0 if score > record else standing.epochs_since_best + 1
    return score >= record
