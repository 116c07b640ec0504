"""The one loop. Methods differ only in the lesson that they give it."""

import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import torch
from torch import Tensor

from embryo_dist.config.training import Execution
from embryo_dist.distributed.engine import Tensors
from embryo_dist.distributed.launch import Metrics
from embryo_dist.distributed.world import World
from embryo_dist.errors import Interrupted, UserError
from embryo_dist.runs import Run
from embryo_dist.terminal import Progress, say
from embryo_dist.training import checkpoint
from embryo_dist.training.checkpoint import Checkpoint, TrainState
from embryo_dist.training.lesson import Lesson
from embryo_dist.training.logger import MetricsLogger
from embryo_dist.training.trainer import Trainer

STEPS_BETWEEN_LINES = 50
SECONDS_BETWEEN_CHECKPOINTS = 300.0


def fit(lesson: Lesson, run: Run, execution: Execution) -> Generator[Metrics, None, Tensors]:
    """Train, from the newest checkpoint if there is one. Yields the metrics; returns the best weights.

    Every rank runs this within `capturable_stream`.
    """
    schedule, world = lesson.schedule, lesson.schedule.world
    saved = checkpoint.load_newest(run.checkpoints)
    standing, best = (saved.standing, saved.best if world.is_main else {}) if saved else (TrainState(), {})
    logger = MetricsLogger(run.metrics_file, standing, schedule, lesson.objective.views)
    if saved:
        say(f"resuming from step {standing.step}")
    if not standing.done:
        if saved:
            lesson.network.load_state_dict(saved.weights)
        with closing(Trainer(lesson, execution)) as trainer:
            if saved:
                trainer.resume(saved.moments, standing.step, next(lesson.batches(range(1))))
            del saved
            yield from _steps(lesson, trainer, logger, standing, best, run, execution.checkpoint_every)
        if standing.step < schedule.steps:
            say(f"stopping early: validation has not improved for {lesson.patience} epochs")
    if not (best := world.broadcast(best)):
        raise UserError(
            "The outputs had collapsed to one point at the end of every epoch, so there is no model: start "
            "again in a new --out, with a lower --lr or from pretrained weights."
        )
    return best


def _steps(
    lesson: Lesson,
    trainer: Trainer,
    logger: MetricsLogger,
    standing: TrainState,
    best: Tensors,
    run: Run,
    every: int | None,
) -> Iterator[Metrics]:
    """Step, validate and save until the run is done. The first rank keeps the best weights in `best`."""
    schedule, world = lesson.schedule, lesson.schedule.world
    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    logger.restart_clock()
    with Progress("step", schedule.steps, standing.step) as progress:
        for batch in logger.timed(lesson.batches(range(standing.step, schedule.steps))):
            lr = lesson.lr(standing.step)
            logger.add(trainer.step(batch, lr))
            standing.step += 1
            world.watchdog.beat(slow=False)
            progress.advance(note=logger.note)

            ends_epoch = standing.step % schedule.steps_per_epoch == 0
            if ends_epoch or standing.step % STEPS_BETWEEN_LINES == 0:
                yield logger.step_line({"lr": lr, **lesson.facts})
            if ends_epoch:
                score, figures = lesson.validate(trainer.weights())
                if kept := _rank_epoch(standing, score, world.broadcast(logger.collapsed)):
                    best.update(_to_first_host(trainer.weights().items(), world))
                exhausted = standing.epochs_since_best >= lesson.patience
                standing.done = exhausted or standing.step == schedule.steps
                yield logger.validation_line(figures, kept)

            stop, overdue = world.any_rank(world.stop.is_set(), time.monotonic() > next_save)
            due = standing.step % every == 0 if every else overdue
            if due or stop or standing.done:
                logger.settle()
                began = time.monotonic()
                _save(trainer, standing, best, run, world)
                repaid = 100 * (time.monotonic() - began)  # Saving gets a hundredth of the run at most.
                next_save = time.monotonic() + max(SECONDS_BETWEEN_CHECKPOINTS, repaid)
            if stop:
                raise Interrupted(f"Stopped at step {standing.step}, and saved: the same command carries on.")
            if standing.done:
                return


def _save(trainer: Trainer, standing: TrainState, best: Tensors, run: Run, world: World) -> None:
    world.watchdog.beat(slow=True)
    weights = {} if standing.done else _to_first_host(trainer.weights().items(), world)
    moments = {} if standing.done else _to_first_host(trainer.moments(), world)
    if world.is_main:
        checkpoint.save(Checkpoint(standing, weights, moments, best), run.checkpoints)
    world.barrier()  # No rank stops, and so ends the job, before the file is whole.
    world.watchdog.beat(slow=standing.done)


def _to_first_host(tensors: Iterable[tuple[str, Tensor]], world: World) -> Tensors:
    """Copies in the first rank's host memory. All ranks help to gather each tensor, and none keeps it."""
    layout = torch.contiguous_format  # As safetensors wants it.
    return {
        name: tensor.to("cpu", copy=True, memory_format=layout) for name, tensor in tensors if world.is_main
    }


def _rank_epoch(standing: TrainState, score: float | None, collapsed: bool) -> bool:
    """Whether this epoch is the one to keep. A tie goes to the longer training, but is no improvement."""
    if collapsed:
        standing.epochs_since_best += 1
        return False
    if score is None:
        standing.epochs_since_best = 0
        return True
    record = -math.inf if standing.best_score is None else standing.best_score
    standing.best_score = max(score, record)
    standing.epochs_since_best = 0 if score > record else standing.epochs_since_best + 1
    return score >= record
