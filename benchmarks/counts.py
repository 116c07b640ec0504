"""What a ResNet-50's step must do, counted: python -m benchmarks.counts [--step-ms SMALL LARGE]

Operations and bytes give the floor of one GPU. The collectives of a real step on two CPU ranks, and the
time of a step on one GPU, give a projection for eight.
"""

import argparse
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from embryo_dist import TrainConfig
from embryo_dist.distributed.launch import launch
from embryo_dist.models.encoder import Encoder
from embryo_dist.training.plan import plan
from embryo_dist.training.setup import make_spec, setup
from embryo_dist.training.trainer import Trainer
from tests.packing import blobs

#  From NVIDIA's data sheets: dense bf16 operations a second, and bytes a second.
GPUS = {"H100 SXM": (989e12, 3.35e12), "H200": (989e12, 4.8e12)}
ADAM_BYTES = 28  # It reads a weight, its gradient and two moments, and writes three of them.
#  Assumed, for eight GPUs on NVLink.
RANKS, LATENCIES, LINK = 8, (10e-6, 30e-6), 300e9
BYTES = {"float": 4, "double": 8}


def passes(views):
    """The operations and bf16 bytes of each convolution's passes: forward, to the weights, to the input."""
    found = []

    def count(conv, inputs, output):
        taken = inputs[0].numel() // (conv.stride[0] ** 2 if conv.kernel_size == (1, 1) else 1)
        cost = 2 * output.numel() * conv.weight[0].numel(), 2 * (taken + output.numel() + conv.weight.numel())
        found.extend([cost] * (3 if inputs[0].requires_grad else 2))

    with torch.device("meta"):
        encoder = Encoder("resnet50", 3, 224)
        for module in encoder.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_hook(count)
        encoder(torch.empty(views, 3, 224, 224))
    return [*found, (0, ADAM_BYTES * sum(weight.numel() for weight in encoder.parameters()))]


def collectives(job, world):
    """The bytes of each all-reduce in a step, once DDP has settled its buckets."""
    with setup(job, world) as encoder:
        spec = make_spec(job, encoder, world)
        trainer, batch = Trainer(spec, job.config), next(spec.batches(range(1)))
        for _ in range(2):
            trainer.step(batch, 0)
        with torch.profiler.profile(record_shapes=True) as profile:
            trainer.step(batch, 0)
    events = [event for event in profile.profiler.kineto_results.events() if event.name().startswith("gloo:")]
    yield {"sizes": [(event.shapes()[0], BYTES[event.dtypes()[0]]) for event in events]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--step-ms", type=float, nargs=2, help="measured on one GPU, at batch 16 and 128")
    steps = parser.parse_args().step_ms

    with tempfile.TemporaryDirectory() as scratch:
        options = {"backbone": "resnet50", "pretrained": False, "batch_size": 32, "wandb": "disabled"}
        config = TrainConfig(data=blobs(Path(scratch, "shards")), out=Path(scratch, "run"), **options)
        (found,) = launch(collectives, plan(config, 2), 2)
    kinds = defaultdict(list)
    for shape, width in found["sizes"]:
        kind = "gradients" if len(shape) == 1 else "BatchNorm" if shape[0] == 2 else "gather"
        kinds[kind].append(torch.Size(shape).numel() * width)
    print("\n| All-reduces in a step, 16 embryos on each of two ranks | count | MB |\n|---|--:|--:|")
    for kind, sizes in kinds.items():
        print(f"| {kind} | {len(sizes)} | {sum(sizes) / 1e6:.2f} |")

    print(f"\n| batch | TFLOP | GB | {' | '.join(f'{name} floor, views/s' for name in GPUS)} |")
    for batch in (16, 128):
        costs = passes(2 * batch)
        floors = [sum(max(work / peak, size / rate) for work, size in costs) for peak, rate in GPUS.values()]
        work, size = map(sum, zip(*costs, strict=True))
        speeds = " | ".join(f"{2 * batch / floor:,.0f}" for floor in floors)
        print(f"| {batch} | {work / 1e12:.2f} | {size / 1e9:.1f} | {speeds} |")

    for batch, step in zip((16, 128), steps, strict=True) if steps else ():
        gathered = sum(kinds["gather"]) * (RANKS * batch) / 32
        for name, sizes in (("global", kinds["BatchNorm"]), ("local", [])):
            count, moved = len(sizes) + len(kinds["gather"]) + len(kinds["gradients"]), sum(sizes) + gathered
            ring = 2 * (RANKS - 1) / RANKS * (moved + sum(kinds["gradients"])) / LINK  # None of it hidden.
            gains = [RANKS * step / (step + 1000 * (count * wait + ring)) for wait in reversed(LATENCIES)]
            print(f"Projected for {RANKS} GPUs, batch {batch} each, {name} BatchNorm:", end=" ")
            print(f"{gains[0]:.1f} to {gains[1]:.1f} times one")


if __name__ == "__main__":
    import_module("benchmarks.counts").main()  # Ranks find their work by its module's name.
