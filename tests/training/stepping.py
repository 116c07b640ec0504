"""Take a few training steps on real ranks, and keep all that they change."""

import socket
import sys
from contextlib import contextmanager
from dataclasses import replace

import torch

from embryo_dist import TrainConfig
from embryo_dist.config.schema import to_yaml
from embryo_dist.distributed.collectives import sum_over_ranks
from embryo_dist.distributed.launch import launch
from embryo_dist.training.plan import plan
from embryo_dist.training.setup import make_spec, setup
from embryo_dist.training.trainer import Trainer


def tiny(shards, out, **options):
    usual = {"backbone": "cbr-tiny", "epochs": 2, "batch_size": 8, "precision": "fp32", "wandb": "disabled"}
    return TrainConfig(data=shards, out=out, **usual | options)


def command(config, *flags):
    """The command line that trains `config`."""
    file = config.out.with_suffix(".yaml")
    file.write_text(to_yaml(config))
    return [sys.executable, "-m", "embryo_dist", "train", "--config", str(file), *flags]


def under_torchrun(config):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, *command(config)[1:]]


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def take_steps(config, world, steps):
    """After one step of SGD, the `moments` are the raw gradients."""
    with setup(job := plan(config, world.size), world) as encoder:
        spec = make_spec(job, encoder, world)
        start = copied(spec.network.state_dict())
        trainer = Trainer(spec, job.config)
        readings = [
            trainer.step(batch, spec.lr(step)) for step, batch in enumerate(spec.batches(range(steps)))
        ]
        losses = sum_over_ranks(torch.stack(readings)[:, 0]).cpu()
        return {
            "start": start,
            "weights": copied(trainer.weights()),
            "moments": copied(dict(trainer.moments())),
            "losses": losses,
        }


def copied(tensors):
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def on_ranks(cases, ranks, folder):
    """`cases` maps names to (config, steps, dtype). Returns, for each name, every rank's outcome."""
    moved = {name: (replace(config, out=folder / name), *rest) for name, (config, *rest) in cases.items()}
    list(launch(_take_all, moved, ranks, grouped=True))
    return {name: [torch.load(folder / name / f"{rank}.pt") for rank in range(ranks)] for name in cases}


def _take_all(cases, world):
    for config, steps, dtype in cases.values():
        with default_dtype(dtype):
            torch.save(take_steps(config, world, steps), config.out / f"{world.rank}.pt")
        yield {}
