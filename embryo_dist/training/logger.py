"""metrics.jsonl, and the progress that the user sees."""

import json
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.collectives import sum_over_ranks
from embryo_dist.distributed.launch import Metrics
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.runs import Run
from embryo_dist.tables import write_table
from embryo_dist.terminal import say
from embryo_dist.training.checkpoint import TrainState
from embryo_dist.training.spec import Validation

COLLAPSED = 1e-6


class MetricsLogger:
    def __init__(self, run: Run, state: TrainState, sampler: BatchSampler, views: int) -> None:
        self._run, self._state, self._sampler, self._views = run, state, sampler, views
        self._pending: list[Tensor] = []
        self._spread = self._speed = self._waited = 0.0
        self.note = ""
        self.restart_clock()
        if sampler.world.device.type == "cuda":  # The self-check or an earlier trial may have needed more.
            torch.cuda.reset_peak_memory_stats(sampler.world.device)
        if sampler.world.is_main:  # Lines written after the checkpoint are about to be written again.
            file = run.metrics_file
            lines = file.read_text().splitlines(keepends=True) if state.lines and file.exists() else []
            write_text(file, "".join(lines[: state.lines]))

    @property
    def collapsed(self) -> bool:
        """Whether the latest step gave all its views the same output."""
        return self._spread < COLLAPSED

    def restart_clock(self) -> None:
        self._since, self._since_step, self._waited = time.perf_counter(), self._state.step, 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, result: Tensor) -> None:
        """Note a step's loss and spread, without waiting for the device to produce them."""
        self._pending.append(result)

    def flush(self) -> None:
        """Wait for the losses so far, and refuse to go on from a loss that is not a number."""
        if not self._pending:
            return
        parts, spreads = torch.stack(self._pending).T
        losses, self._spread, self._pending = sum_over_ranks(parts).tolist(), spreads[-1].item(), []
        for step, loss in enumerate(losses, self._state.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss is not finite at step {step}: start again in a new --out, with a lower --lr "
                    "or a higher --temperature."
                )
        self._state.losses += losses

    def log_step(self, constants: Metrics) -> Metrics:
        self.flush()
        losses, device = self._state.losses, self._sampler.world.device
        views = (self._state.step - self._since_step) * self._sampler.batch_size * self._views
        self._speed = views / (time.perf_counter() - self._since)
        line = {
            "loss": sum(losses) / len(losses),
            "spread": self._spread,
            **constants,
            "data_wait_seconds": self._waited,
        }
        if device.type == "cuda":
            line["gpu_memory_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        self.note = f"loss {line['loss']:.4f}, {self._speed:,.0f} views/s"
        losses.clear()
        self.restart_clock()
        return self._write(line)

    def log_validation(self, validation: Validation, kept: bool) -> Metrics:
        if kept and self._sampler.world.is_main and validation.predictions is not None:
            write_table(validation.predictions, self._run.validation_file)
        line = self._write({**validation.metrics, "kept": kept})
        shown = [
            f"{name.replace('_', ' ')} {value:.3f}"
            for name, value in validation.metrics.items()
            if value is not None
        ]
        if self.collapsed:
            shown.append("not kept: the outputs have collapsed to one point")
        say(f"epoch {line['epoch']}/{self._sampler.epochs}: {', '.join([self.note, *shown])}")
        self.restart_clock()
        return line

    def _write(self, values: Metrics) -> Metrics:
        step = self._state.step
        epoch = math.ceil(step / self._sampler.steps_per_epoch)
        line = {"step": step, "epoch": epoch, **values, "views_per_second": self._speed}
        self._state.lines += 1
        if self._sampler.world.is_main:
            with self._run.metrics_file.open("a") as file:
                file.write(json.dumps(line) + "\n")
        return line
