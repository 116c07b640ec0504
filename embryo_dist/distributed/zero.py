"""DeepSpeed's ZeRO as an engine."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from embryo_dist.distributed.engine import Tensors, Weights

BUCKET = 10**7  # Elements. DeepSpeed's own 5e8 is twenty ResNet-50s.


class ZeRO:
    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer, stage: int, chunks: int) -> None:
        os.environ["DS_ACCELERATOR"] = next(network.parameters()).device.type
        logging.getLogger("DeepSpeed").addFilter(lambda line: line.levelno >= logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
        import deepspeed

        # On CPU it would spend half a minute building an all-reduce that only its inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._network, self._deepspeed = network, deepspeed
        self._engine, *_ = deepspeed.initialize(
            model=network.to(memory_format=torch.contiguous_format),
            optimizer=optimizer,
            config={
                "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own loader and timer read it.
                "gradient_accumulation_steps": chunks,
                "gradient_clipping": 0.0,
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {
                    "stage": stage,
                    "reduce_bucket_size": BUCKET,
                    "allgather_bucket_size": BUCKET,
                    "stage3_prefetch_bucket_size": BUCKET,
                },
            },
        )

    def forward(self, images: Tensor, last: bool) -> Tensor:
        return self._engine(images)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        self._engine.step()  # It counts the chunks itself, and acts on the last.

    def weights(self) -> Weights:
        return _Gathered(self._network.state_dict(keep_vars=True), self._deepspeed.zero.GatheredParameters)

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, name)

    def set_moment(self, parameter: nn.Parameter, name: str, value: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, value.to(parameter.device), name)


@dataclass(frozen=True, eq=False)
class _Gathered(Mapping[str, Tensor]):
    """Whole tensors, gathered as they are looked up, so that a rank need hold only one at a time."""

    parts: Tensors
    gathering: Callable[[list[Tensor]], AbstractContextManager[object]]

    def __getitem__(self, name: str) -> Tensor:
        with self.gathering([self.parts[name]]):
            return self.parts[name].detach().clone()

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)
