"""Loss curves that no refactoring may change. They are in float64, so that any CPU repeats them.

`python -m tests.training.test_golden` records them again, after a change of the mathematics that is meant.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch

from embryo_dist.distributed.launch import launch
from embryo_dist.runs import Run
from embryo_dist.training.train import epochs
from tests.training.stepping import default_dtype, tiny

GOLDEN = Path(__file__).with_name("golden.json")
SHARDS = Path(__file__).parents[1] / "formats" / "1" / "shards"
CASES = {
    "supcon": {},
    "supcon-kmeans": {"head": "kmeans"},
    "supcon-rff": {"head": "rff", "temperature": 0.5},
    "supcon-chunked-sgd": {"chunk_size": 5, "optimizer": "sgd", "unfreeze": 2},
    "simclr": {"method": "simclr"},
    "ce": {"method": "ce"},
}


def _train_all(folder, world):
    for name, options in CASES.items():
        config = tiny(SHARDS, folder / name, backbone="test_resnet", pretrained=False, epochs=4, **options)
        with default_dtype(torch.float64):
            yield from epochs(config)


def curves(ranks, folder):
    list(launch(_train_all, folder, ranks, grouped=True))
    return {
        name: {
            key: [line[key] for line in Run(folder / name).metrics() if key in line]
            for key in ("loss", "lr", "val_auc")
        }
        for name in CASES
    }


@pytest.fixture(scope="module", params=[1, 2])
def found(request, tmp_path_factory):
    return request.param, curves(request.param, tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("name", CASES)
def test_the_curves_are_unchanged(found, name):
    ranks, each = found
    for key, expected in json.loads(GOLDEN.read_text())[str(ranks)][name].items():
        assert each[name][key] == pytest.approx(expected, rel=1e-6), key


if __name__ == "__main__":
    from tests.training import test_golden  # Ranks import their work by its module's name.

    with tempfile.TemporaryDirectory() as scratch:
        recorded = {ranks: test_golden.curves(ranks, Path(scratch, str(ranks))) for ranks in (1, 2)}
    GOLDEN.write_text(json.dumps(recorded, indent=1) + "\n")
