"""A network with its optimiser and engine: what takes steps, and what a checkpoint restores."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from embryo_dist.config.training import Execution
from embryo_dist.data.loader import Batch
from embryo_dist.distributed.batchnorm import BatchCounts, make_global
from embryo_dist.distributed.engine import DDP, Engine, Tensors, Weights
from embryo_dist.distributed.zero import ZeRO
from embryo_dist.training.fast.graph import Replay
from embryo_dist.training.fast.hardware import captures
from embryo_dist.training.spec import TrainSpec
from embryo_dist.training.step import Step, statistics_kept

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


class Trainer:
    def __init__(self, spec: TrainSpec, execution: Execution) -> None:
        network, sampler, world, counts = spec.network, spec.sampler, spec.sampler.world, BatchCounts()
        self._shares_statistics = spec.batchnorm == "global" or world.size == 1
        if spec.batchnorm == "global" and dist.is_initialized():
            make_global(network, counts)
        network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._trained = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._moments = MOMENTS[spec.optimizer]

        captured = captures(execution, world.device)
        lr = torch.zeros((), device=world.device) if captured else 0.0  # A graph would freeze a number.
        if spec.optimizer == "adam":
            self._optimizer: Optimizer = Adam(self._trained.values(), lr, fused=True, capturable=captured)
        else:
            self._optimizer = SGD(self._trained.values(), lr, momentum=0.9, fused=True)

        if execution.engine == "ddp":
            self._engine: Engine = DDP(network, self._optimizer)
        else:
            self._engine = ZeRO(network, self._optimizer, int(execution.engine[-1]), len(sampler.chunks))
        self._eager = Step(spec, self._engine, counts)
        self._replay = Replay(self._eager, self._optimizer) if captured else None

    def step(self, batch: Batch, lr: float) -> Tensor:
        self._set_lr(lr)
        return (self._replay or self._eager)(batch)

    def close(self) -> None:
        if self._replay:
            self._replay.close()

    def weights(self) -> Weights:
        """The whole state dict, the same on every rank."""
        if not self._shares_statistics:
            for buffer in self._eager.spec.network.buffers():
                dist.broadcast(buffer, 0)
        return self._engine.weights()

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        """The optimiser's state, whole and by name, so that any engine on any ranks can take it up."""
        for name, parameter in self._trained.items():
            for moment in self._moments:
                yield f"{moment}/{name}", self._engine.moment(parameter, moment)

    def resume(self, moments: Tensors, steps: int, any_batch: Batch) -> None:
        self._set_lr(0.0)
        with statistics_kept(self._eager.spec.network):
            self._eager(any_batch)  # Changes nothing, but makes the engine lay out its state.
        for key, value in moments.items():
            moment, name = key.split("/")
            self._engine.set_moment(self._trained[name], moment, value)
        for state in self._optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def _set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
