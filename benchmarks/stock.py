"""The stock stack: webdataset, albumentations in loader workers, torchvision and pytorch-metric-learning.

python -m benchmarks.stock FOLDER '{"setting": "compiled", "batch": 16, "steps": 80}'   # steady speed
python -m benchmarks.stock FOLDER '{"epochs": 200}'                                      # a whole job
"""

import itertools
import json
import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import psutil
import timm
import torch
import torchvision
import webdataset
from pytorch_metric_learning.losses import SupConLoss
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

from embryo_dist.models.networks import cbr

STRETCHES = 6  # The first is warm-up.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Options:
    setting: str = "fp32"
    """fp32; `tuned` adds channels-last and fused Adam; `bf16` adds that too; `compiled` adds that too."""
    batch: int = 16
    workers: int = 1
    steps: int = 0
    """In each timed stretch."""
    epochs: int = 0
    method: str = "supcon"
    backbone: str = "resnet50"
    unfreeze: int | str = "all"
    size: int = 224


def augmentation(options, training=True):
    if options.method == "simclr":
        changes = [
            A.RandomResizedCrop((options.size,) * 2, (0.2, 1)),
            A.HorizontalFlip(),
            A.VerticalFlip(),
            A.RandomBrightnessContrast(0.4, 0.4, p=0.8),
            A.GaussianBlur(),
        ]
    else:
        changes = [A.HorizontalFlip(p=0.2), A.Rotate(180, p=0.2), A.RandomBrightnessContrast(0, 0.2, p=0.2)]
    return A.Compose([*changes * training, A.Normalize(), A.ToTensorV2()])


def views(transform, count, sample):
    image = cv2.imdecode(np.frombuffer(sample["png"], np.uint8), cv2.IMREAD_COLOR)
    return *(transform(image=image)["image"] for _ in range(count)), int(sample["cls"])


def loader(folder, options, split="train", *, training=True):
    """Endless and augmented for training; otherwise one pass, with one view of each sample."""
    tars = sorted(map(str, folder.glob(f"stock-{split}-*.tar")))
    stream = webdataset.WebDataset(tars, resampled=training, shardshuffle=False)
    count = 2 if training and options.method != "ce" else 1
    stream = stream.shuffle(200 if training else 0).map(
        partial(views, augmentation(options, training), count)
    )
    workers = options.workers if training else min(options.workers, len(tars))
    return torch.utils.data.DataLoader(
        stream,
        options.batch,
        num_workers=workers,
        pin_memory=DEVICE == "cuda",
        persistent_workers=workers > 0,
    )


def encoder_and_width(options):
    if options.backbone in cbr.SHAPES:
        encoder = cbr.CBR(options.backbone, 3)
    elif options.backbone.startswith("resnet"):
        encoder = torchvision.models.get_model(options.backbone)
        encoder.head_hidden_size, encoder.fc = encoder.fc.in_features, nn.Identity()
    elif options.backbone.startswith("vgg"):
        encoder = torchvision.models.get_model(options.backbone)
        encoder.head_hidden_size = encoder.classifier.pop(-1).in_features
    else:
        encoder = timm.create_model(options.backbone, num_classes=0, img_size=options.size)
    if options.unfreeze != "all":
        encoder.requires_grad_(False)
        for stage in [encoder.layer4, encoder.layer3, encoder.layer2, encoder.layer1][: options.unfreeze]:
            stage.requires_grad_()
    return encoder, encoder.head_hidden_size


class Trainer:
    def __init__(self, folder, options):
        cv2.setNumThreads(0)
        torch.backends.cudnn.benchmark = True
        self.options, self.batches = options, iter(loader(folder, options))
        self.layout = torch.contiguous_format if options.setting == "fp32" else torch.channels_last
        self.encoder, width = encoder_and_width(options)
        mlp = nn.Sequential(nn.Linear(width, 128), nn.LeakyReLU(), nn.Linear(128, 128))
        self.network = nn.Sequential(self.encoder, nn.Linear(width, 2) if options.method == "ce" else mlp)
        self.network.to(DEVICE, memory_format=self.layout)
        fused = None if options.setting == "fp32" else True
        self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-5, fused=fused)
        self.model = self.network
        if options.setting == "compiled":
            self.model = torch.compile(self.network, mode="reduce-overhead")
        self.criterion = nn.CrossEntropyLoss() if options.method == "ce" else SupConLoss(temperature=0.1)

    def forward(self, model, images):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.options.setting in ("bf16", "compiled")):
            return model(images.contiguous(memory_format=self.layout)).float()

    def train(self, steps):
        self.network.train()
        for *pair, labels in itertools.islice(self.batches, steps):
            images = torch.cat([view.to(DEVICE, non_blocking=True) for view in pair])
            labels = torch.arange(len(labels)) if self.options.method == "simclr" else labels
            self.optimizer.zero_grad()
            outputs = self.forward(self.model, images)
            loss = self.criterion(outputs, labels.to(DEVICE, non_blocking=True).repeat(len(pair)))
            loss.backward()
            self.optimizer.step()
        loss.item()

    @torch.no_grad()
    def outputs(self, model, batches):
        self.network.eval()
        found = [(self.forward(model, images.to(DEVICE)), labels) for images, labels in batches]
        return [torch.cat(part).cpu() for part in zip(*found, strict=True)]


def steady(folder, options):
    trainer, ends = Trainer(folder, options), []
    for _ in range(STRETCHES):
        trainer.train(options.steps)
        ends.append(time.time())
    return {
        "speeds": (2 * options.batch * options.steps / np.diff(ends)).tolist(),
        "setup": ends[0] - psutil.Process().create_time() - np.median(np.diff(ends)),
        "memory": torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else None,
    }


def job(folder, options):
    """It does less than ours: it validates by the loss, scores one view an embryo, and writes no report."""
    began, trainer, best = time.time(), Trainer(folder, options), np.inf
    steps = (pd.read_csv(folder / "labels.csv")["split"] == "train").sum() // options.batch
    train, val, test = (loader(folder, options, split, training=False) for split in ("train", "val", "test"))
    for _ in range(options.epochs if options.unfreeze else 0):
        trainer.train(steps)
        if (loss := trainer.criterion(*trainer.outputs(trainer.network, val))) < best:
            best, weights = (
                loss,
                {name: value.clone() for name, value in trainer.network.state_dict().items()},
            )
    if options.unfreeze:
        trainer.network.load_state_dict(weights)
    classifier = LogisticRegression(C=0.01, max_iter=1000).fit(*trainer.outputs(trainer.encoder, train))
    features, labels = trainer.outputs(trainer.encoder, test)
    torch.save(trainer.network.state_dict(), folder / "stock.pt")
    return {
        "auc": roc_auc_score(labels, classifier.decision_function(features)),
        "seconds": time.time() - began,
    }


if __name__ == "__main__":
    given = Options(**json.loads(sys.argv[2]))
    print(json.dumps((job if given.epochs else steady)(Path(sys.argv[1]), given)))
