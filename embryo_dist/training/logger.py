"""The loop's account of itself: metrics.jsonl, and the progress that the user sees."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from embryo_dist.data.loader import Batch
from embryo_dist.data.sampler import BatchSampler
from embryo_dist.distributed.collectives import sum_over_ranks
from embryo_dist.distributed.launch import Metrics
from embryo_dist.errors import UserError
from embryo_dist.files import write_text
from embryo_dist.terminal import say
from embryo_dist.training.checkpoint import TrainState

COLLAPSED = 1e-6


class MetricsLogger:
    def __init__(self, file: Path, standing: TrainState, schedule: BatchSampler, views: int) -> None:
        self._file, self._standing, self._schedule, self._views = file, standing, schedule, views
        self._readings: list[Tensor] = []
        self._spread = self._speed = self._waited = 0.0
        self.note = ""
        self.restart_clock()
        if schedule.world.device.type == "cuda":  # The self-check or an earlier trial may have needed more.
            torch.cuda.reset_peak_memory_stats(schedule.world.device)
        if schedule.world.is_main:  # Lines written after the checkpoint are about to be written again.
            lines = file.read_text().splitlines(keepends=True) if standing.lines and file.exists() else []
            write_text(file, "".join(lines[: standing.lines]))

    @property
    def collapsed(self) -> bool:
        """Whether the latest step gave all its views the same output."""
        return self._spread < COLLAPSED

    def restart_clock(self) -> None:
        self._since, self._since_step, self._waited = time.perf_counter(), self._standing.step, 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, reading: Tensor) -> None:
        """Note a step's loss and spread, without waiting for the device to produce them."""
        self._readings.append(reading)

    def settle(self) -> None:
        """Wait for the readings so far, and refuse to go on from a loss that is not a number."""
        if not self._readings:
            return
        parts, spreads = torch.stack(self._readings).T
        losses, self._spread, self._readings = sum_over_ranks(parts).tolist(), spreads[-1].item(), []
        for step, loss in enumerate(losses, self._standing.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss is not finite at step {step}: start again in a new --out, with a lower --lr "
                    "or a higher --temperature."
                )
        self._standing.losses += losses

    def step_line(self, facts: Metrics) -> Metrics:
        self.settle()
        losses, device = self._standing.losses, self._schedule.world.device
        views = (self._standing.step - self._since_step) * self._schedule.batch_size * self._views
        self._speed = views / (time.perf_counter() - self._since)
        line = {
            "loss": sum(losses) / len(losses),
            "spread": self._spread,
            **facts,
            "data_wait_seconds": self._waited,
        }
        if device.type == "cuda":
            line["gpu_memory_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        self.note = f"loss {line['loss']:.4f}, {self._speed:,.0f} views/s"
        losses.clear()
        self.restart_clock()
        return self._write(line)

    def validation_line(self, figures: Metrics, kept: bool) -> Metrics:
        line = self._write({**figures, "kept": kept})
        shown = [
            f"{name.replace('_', ' ')} {value:.3f}" for name, value in figures.items() if value is not None
        ]
        if self.collapsed:
            shown.append("not kept: the outputs have collapsed to one point")
        say(f"epoch {line['epoch']}/{self._schedule.epochs}: {', '.join([self.note, *shown])}")
        self.restart_clock()
        return line

    def _write(self, values: Metrics) -> Metrics:
        step = self._standing.step
        epoch = math.ceil(step / self._schedule.steps_per_epoch)
        line = {"step": step, "epoch": epoch, **values, "views_per_second": self._speed}
        self._standing.lines += 1
        if self._schedule.world.is_main:
            with self._file.open("a") as file:
                file.write(json.dumps(line) + "\n")
        return line
