"""Each head, encoder family and depth of unfreezing learns the demo's task on two ranks."""

import pytest

from embryo_dist import BuildConfig, TrainConfig, build_shards, train
from embryo_dist.runs import Run
from embryo_dist.synthetic.cohort import PATTERN, simulate
from embryo_dist.tables import write_table

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    write_table(simulate(folder / "frames", 120, 0), folder / "labels.csv")
    source = {"images": folder / "frames", "labels": folder / "labels.csv", "pattern": PATTERN}
    for size in (40, 70):
        build_shards(BuildConfig(**source, hpi=115, size=size, synthetic=True, out=folder / str(size)))
    return folder


def auc_on_two_ranks(shards, out, **options):
    auc = train(TrainConfig(data=shards, out=out, devices=2, batch_size=16, wandb="disabled", **options))[
        "test"
    ]["auc"]
    print(f"test AUC {auc:.3f}")
    return auc


@pytest.fixture(scope="module")
def untrained(cohort):
    return auc_on_two_ranks(cohort / "40", cohort / "untrained", backbone="cbr-tiny", unfreeze=0)


@pytest.mark.parametrize(
    "options",
    [
        {"head": "mlp"},
        {"head": "kmeans"},
        {"head": "rff"},
        {"method": "ce"},
        *({"unfreeze": n} for n in (1, 2, 3)),
    ],
    ids=str,
)
def test_a_small_encoder_learns_from_random_weights(options, cohort, untrained, tmp_path):
    assert auc_on_two_ranks(
        cohort / "40", tmp_path, backbone="cbr-tiny", epochs=10, lr=4e-4, **options
    ) > max(untrained, 0.8)


@pytest.mark.parametrize(
    ("backbone", "unfreeze"),
    [
        ("resnet50.tv_in1k", "all"),
        ("vgg16.tv_in1k", 3),
        ("convnext_tiny.fb_in22k", 2),
        ("vit_small_patch14_dinov2.lvd142m", 4),
    ],
)
def test_a_pretrained_encoder_learns(backbone, unfreeze, cohort, tmp_path):
    assert (
        auc_on_two_ranks(cohort / "70", tmp_path, backbone=backbone, unfreeze=unfreeze, epochs=3, lr=1e-4)
        > 0.8
    )
    first, *_, last = (line for line in Run(tmp_path).metrics() if "loss" in line)
    assert last["loss"] < min(first["loss"], last["chance_loss"])
