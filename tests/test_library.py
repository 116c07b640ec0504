"""The pieces for a user's own loop, and the loop of docs/library.md."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses as metric_learning
from torch.utils.data import DataLoader, DistributedSampler

from embryo_dist import ShardDataset, UserError, load_model, train
from embryo_dist.shards.reading import open_shards
from tests import packing
from tests.targets.tables import clinic
from tests.test_manual import ROOT, examples
from tests.training.stepping import tiny


def test_a_dataset_gives_the_stored_pixels_and_their_labels(blob_shards):
    shards, dataset = open_shards(blob_shards), ShardDataset(blob_shards, split="val", task="viability")
    rows = np.flatnonzero(shards.samples["split"] == "val")
    loader = DataLoader(dataset, batch_size=len(dataset), num_workers=1, multiprocessing_context="spawn")
    [(images, labels)] = loader
    assert torch.equal(images, torch.from_numpy(shards.read(rows)).movedim(3, 1).float() / 255)
    assert [dataset.classes[label] for label in labels] == list(shards.samples["viability"][rows])
    assert list(dataset.samples["embryo"]) == list(shards.samples["embryo"][rows])

    turned = ShardDataset(str(blob_shards), "val", positive="nonviable", transform=torch.fliplr)
    assert torch.equal(turned[-1][0], images[-1].fliplr()) and turned[-1][1] == 1 - labels[-1]
    with pytest.raises(UserError, match="did you mean train"):
        ShardDataset(blob_shards, "training")


def test_a_dataset_gives_grades_numbers_and_several_tasks(tmp_path):
    pixels, samples = clinic((24, 0, 0))
    shards = packing.pack(tmp_path, pixels, samples.assign(gardner=["2", *samples["gardner"][1:]]))

    def labels(**options):
        dataset = ShardDataset(shards, **options)
        [(_, found)] = DataLoader(dataset, batch_size=len(dataset))
        return dataset, found

    grades, found = labels(order="grade=c,b,a", where="grade=a,b")
    assert grades.classes == tuple("abc") and found.dtype == torch.int64 and set(found.tolist()) == {0, 1}
    assert [grades.classes[label] for label in found] == list(grades.samples["grade"])

    numbers, found = labels(numeric="diameter")
    assert len(numbers) == 19 and torch.equal(found, torch.tensor([*map(float, numbers.samples["diameter"])]))

    parts, found = labels(task="gardner")
    spelt = [zip(parts.tasks.values(), row, strict=True) for row in found.tolist()]
    assert ["".join(names[at] for names, at in row if at >= 0) for row in spelt] == list(
        parts.samples["gardner"]
    )

    mixed, found = labels(task=["implanted", "diameter"], numeric="diameter")
    assert found.isnan().sum(0).tolist() == [3, 4] and "unknown for 4 embryos" in mixed.notes[0]


def test_the_documented_loop_on_two_ranks_learns_what_one_process_does(blob_shards, tmp_path):
    [loop] = [text for text in examples(ROOT / "docs/library.md") if "init_process_group" in text]
    (tmp_path / "loop.py").write_text(loop)
    (tmp_path / "data").symlink_to(blob_shards)
    train(tiny(blob_shards, tmp_path / "runs/day5", epochs=1))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, "--nproc-per-node=2", "loop.py"], cwd=tmp_path, env=environment, check=True)

    torch.manual_seed(0)
    dataset, encoder = ShardDataset(blob_shards), load_model(tmp_path / "runs/day5").encoder
    model = torch.nn.Sequential(encoder, torch.nn.Linear(encoder.width, 128))
    optimizer, sampler = torch.optim.SGD(model.parameters(), 1e-3, 0.9), DistributedSampler(dataset, 1, 0)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(dataset, 16, sampler=sampler):
            outputs = model(torch.cat([images, images.flip(-1)]))
            optimizer.zero_grad()
            metric_learning.SupConLoss(0.1)(outputs, labels.repeat(2)).backward()
            optimizer.step()

    start = load_model(str(tmp_path / "runs/day5/model.safetensors")).encoder.state_dict()
    found, expected = (
        torch.cat([(state[name] - start[name]).flatten() for name in start])
        for state in (torch.load(tmp_path / "encoder.pt"), encoder.state_dict())
    )
    assert (found - expected).norm() < 0.01 * expected.norm()
