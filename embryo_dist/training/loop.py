"""The one loop: load, then step, validate and save."""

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
from embryo_dist.training.logger import MetricsLogger
from embryo_dist.training.spec import TrainSpec
from embryo_dist.training.trainer import Trainer

LOG_EVERY = 50
SECONDS_BETWEEN_CHECKPOINTS = 300.0


def fit(spec: TrainSpec, run: Run, execution: Execution) -> Generator[Metrics, None, Tensors]:
    """Train, from the newest checkpoint if there is one. Yields the metrics; returns the best weights.

    Every rank runs this within `capturable_stream`.
    """
    sampler, world = spec.sampler, spec.sampler.world
    saved = checkpoint.load_newest(run.checkpoints)
    state, best = (saved.state, saved.best if world.is_main else {}) if saved else (TrainState(), {})
    logger = MetricsLogger(run, state, sampler, spec.views)
    if saved:
        say(f"resuming from step {state.step}")
    if not state.done:
        if saved:
            spec.network.load_state_dict(saved.weights)
        with closing(Trainer(spec, execution)) as trainer:
            if saved:
                trainer.resume(saved.moments, state.step, next(spec.batches(range(1))))
            del saved
            yield from _steps(spec, trainer, logger, state, best, run, execution.checkpoint_every)
        if state.step < sampler.steps:
            say(f"stopping early: validation has not improved for {spec.patience} epochs")
    if not (best := world.broadcast(best)):
        raise UserError(
            "The outputs had collapsed to one point at the end of every epoch, so there is no model: start "
            "again in a new --out, with a lower --lr or from pretrained weights."
        )
    return best


def _steps(
    spec: TrainSpec,
    trainer: Trainer,
    logger: MetricsLogger,
    state: TrainState,
    best: Tensors,
    run: Run,
    every: int | None,
) -> Iterator[Metrics]:
    """Step, validate and save until the run is done. The main rank keeps the best weights in `best`."""
    sampler, world = spec.sampler, spec.sampler.world
    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    logger.restart_clock()
    with Progress("step", sampler.steps, state.step) as progress:
        for batch in logger.timed(spec.batches(range(state.step, sampler.steps))):
            lr = spec.lr(state.step)
            logger.add(trainer.step(batch, lr))
            state.step += 1
            world.watchdog.beat(slow=False)
            progress.advance(note=logger.note)

            ends_epoch = state.step % sampler.steps_per_epoch == 0
            if ends_epoch or state.step % LOG_EVERY == 0:
                yield logger.log_step({"lr": lr, **spec.constants})
            if ends_epoch:
                validation = spec.validate(trainer.weights())
                if kept := _is_best(state, validation.score, world.broadcast(logger.collapsed)):
                    best.update(_to_main_host(trainer.weights().items(), world))
                exhausted = state.epochs_since_best >= spec.patience
                state.done = exhausted or state.step == sampler.steps
                yield logger.log_validation(validation, kept)

            stop, overdue = world.any_rank(world.stop.is_set(), time.monotonic() > next_save)
            due = state.step % every == 0 if every else overdue
            if due or stop or state.done:
                logger.flush()
                began = time.monotonic()
                _save(trainer, state, best, run, world)
                repaid = 100 * (time.monotonic() - began)  # Saving gets a hundredth of the run at most.
                next_save = time.monotonic() + max(SECONDS_BETWEEN_CHECKPOINTS, repaid)
            if stop:
                raise Interrupted(f"Stopped at step {state.step}, and saved: the same command carries on.")
            if state.done:
                return


def _save(trainer: Trainer, state: TrainState, best: Tensors, run: Run, world: World) -> None:
    world.watchdog.beat(slow=True)
    weights = {} if state.done else _to_main_host(trainer.weights().items(), world)
    moments = {} if state.done else _to_main_host(trainer.moments(), world)
    if world.is_main:
        checkpoint.save(Checkpoint(state, weights, moments, best), run.checkpoints)
    world.barrier()  # No rank stops, and so ends the job, before the file is whole.
    world.watchdog.beat(slow=state.done)


def _to_main_host(tensors: Iterable[tuple[str, Tensor]], world: World) -> Tensors:
    """Copies in the main rank's host memory. All ranks help to gather each tensor, and none keeps it."""
    layout = torch.contiguous_format  # As safetensors wants it.
    return {
        name: tensor.to("cpu", copy=True, memory_format=layout) for name, tensor in tensors if world.is_main
    }


def _is_best(state: TrainState, score: float | None, collapsed: bool) -> bool:
    """Whether this epoch is the one to keep. A tie goes to the longer training, but is no improvement."""
    if collapsed:
        state.epochs_since_best += 1
        return False
    if score is None:
        state.epochs_since_best = 0
        return True
    record = -math.inf if state.best_score is None else state.best_score
    state.best_score = max(score, record)
    state.epochs_since_best = 0 if score > record else state.epochs_since_best + 1
    return score >= record
