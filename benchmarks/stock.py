"""The stock stack: webdataset, albumentations in loader workers, torchvision and pytorch-metric-learning.

python benchmarks/stock.py FOLDER fp32|tuned|bf16|compiled BATCH WORKERS STEPS
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import psutil
import torch
import torchvision
import webdataset
from pytorch_metric_learning.losses import SupConLoss
from torch import nn

STRETCHES = 6  # The first is warm-up.

AUGMENT = A.Compose([
    A.HorizontalFlip(p=0.2),
    A.Rotate(180, p=0.2),
    A.RandomBrightnessContrast(0, 0.2, p=0.2),
    A.Normalize(),
    A.ToTensorV2(),
])  # fmt: skip


def views(sample: dict) -> tuple[torch.Tensor, torch.Tensor, int]:
    image = cv2.imdecode(np.frombuffer(sample["png"], np.uint8), cv2.IMREAD_COLOR)
    return AUGMENT(image=image)["image"], AUGMENT(image=image)["image"], int(sample["cls"])


def main(folder: Path, setting: str, batch: int, workers: int, steps: int) -> dict:
    cv2.setNumThreads(0)
    torch.backends.cudnn.benchmark = True
    device, on_gpu = ("cuda", True) if torch.cuda.is_available() else ("cpu", False)
    tars = sorted(map(str, folder.glob("stock-*.tar")))
    stream = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).shuffle(200).map(views)
    batches = iter(torch.utils.data.DataLoader(stream, batch, num_workers=workers, pin_memory=on_gpu))

    layout = torch.contiguous_format if setting == "fp32" else torch.channels_last
    network = torchvision.models.resnet50()
    network.fc = nn.Sequential(nn.Linear(2048, 128), nn.LeakyReLU(), nn.Linear(128, 128))
    network.to(device, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=None if setting == "fp32" else True)
    model = torch.compile(network, mode="reduce-overhead") if setting == "compiled" else network
    criterion, ends = SupConLoss(temperature=0.1), []
    for _ in range(STRETCHES):
        for *pair, labels in itertools.islice(batches, steps):
            images = torch.cat([view.to(device, non_blocking=True) for view in pair])
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=setting in ("bf16", "compiled")):
                embeddings = model(images.contiguous(memory_format=layout))
            loss = criterion(embeddings.float(), labels.to(device, non_blocking=True).repeat(2))
            loss.backward()
            optimizer.step()
        loss.item()
        ends.append(time.time())
    speeds = 2 * batch * steps / np.diff(ends)
    return {
        "speeds": speeds.tolist(),
        "setup": ends[0] - psutil.Process().create_time() - np.median(np.diff(ends)),
        "memory": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))))
