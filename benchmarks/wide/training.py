"""Whole `train` jobs, each beside the stock stack's job with the same encoder, method and depth."""

import io
import shutil
from contextlib import closing, redirect_stdout

from benchmarks.wide.timing import Row, timed
from benchmarks.workload import measure, prepare
from embryo_dist import TrainConfig
from embryo_dist.config.schema import to_yaml
from embryo_dist.training.train import epochs

SIZE = 48
USUAL = {"backbone": "resnet18", "epochs": 4}
COUNTS = {"small": {"train": 192, "val": 24, "test": 24}, "large": {"train": 3200, "val": 100, "test": 100}}
ALIKE = {
    "supcon": {},
    "simclr": {"method": "simclr"},
    "ce": {"method": "ce"},
    "CBR": {"backbone": "cbr-tiny"},
    "VGG16, 1 epoch": {"backbone": "vgg16", "epochs": 1},
    "ViT": {"backbone": "vit_tiny_patch16_224"},
}
OURS_ALONE = {
    "`--head kmeans`": {"head": "kmeans"},
    "`--head rff`": {"head": "rff"},
    **{
        f"two ranks, {engine}": {"devices": 2, "engine": engine}
        for engine in ("ddp", "zero1", "zero2", "zero3")
    },
}


def configured(folder, options):
    shutil.rmtree(folder / "run", ignore_errors=True)
    usual = {"pretrained": False, "lr": 1e-5, "batch_size": 16, "wandb": "disabled"}
    config = TrainConfig(data=folder / "shards", out=folder / "run", **usual | USUAL | options)
    (folder / "train.yaml").write_text(to_yaml(config))
    return config


def ours(folder, options):
    configured(folder, options)
    return timed("train", "--config", folder / "train.yaml")


def stock(folder, options):
    return measure("stock", folder, USUAL | {"size": SIZE} | options)["seconds"]


def rows(folder):
    small, large = folder / "small", folder / "large"
    for name, counts in COUNTS.items():
        prepare(folder / name, counts, SIZE)
    references = {}
    for name, options in ALIKE.items():
        references[name] = stock(small, options)
        yield Row(f"`train`, {name}", *ours(small, options), "stock", references[name])
    for name, options in OURS_ALONE.items():
        yield Row(
            f"`train`, {name}", *ours(small, options), "stock, MLP head, one rank", references["supcon"]
        )

    (small / "run").rename(small / "ancestor")
    for depth in range(5):
        transfer = {"method": "ce", "unfreeze": depth}
        taken = ours(small, transfer | {"init": small / "ancestor"})
        yield Row(f"`train`, transfer at depth {depth}", *taken, "stock", stock(small, transfer))

    with (
        closing(epochs(configured(small, {"checkpoint_every": 24}))) as lines,
        redirect_stdout(io.StringIO()),
    ):
        next(line for line in lines if line["epoch"] == 3)  # Past the checkpoint at step 24 of 48.
    taken = timed("train", "--config", small / "train.yaml")
    yield Row("`train`, resumed halfway", *taken, "half of stock's job", references["supcon"] / 2)

    once = {"epochs": 1}
    yield Row("`train`, 3,200 embryos, 1 epoch", *ours(large, once), "stock", stock(large, once))
