"""Rymarczyk et al. in miniature: a supervised and a SimCLR model on prostate tiles, compared.

    python -m benchmarks.gleason IMAGES OUT

IMAGES has a folder of JPEGs for each grade. Each JPEG is a parent image, whose tiles stay in one split.
"""

import argparse
from pathlib import Path

from embryo_dist import BuildConfig, CompareConfig, TrainConfig, build_shards, compare, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=48)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--backbone", default="cbr-tiny")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    shards = options.out / "shards"
    tiling = {"pattern": "{label}/{embryo}.jpg", "tile": 250, "size": options.size, "group_by": "embryo"}
    build_shards(BuildConfig(images=options.images, out=shards, **tiling))

    recipe = {"backbone": options.backbone, "pretrained": False, "epochs": options.epochs, "batch_size": 32}
    runs = {method: options.out / method for method in ("ce", "simclr")}
    for method, out in runs.items():
        train(TrainConfig(data=shards, out=out, method=method, seed=options.seed, wandb="disabled", **recipe))

    # Validation alone has too few parents for any test, and nothing is chosen on this outcome.
    held_out = CompareConfig(
        runs=tuple(runs.values()), out=options.out / "comparison", splits=("val", "test")
    )
    found = compare(held_out)
    print(found.sensitivity.to_string(index=False, float_format="{:.3g}".format))
    print(found.svcca.pivot(index="layer", columns="pair", values="similarity").round(2).to_string())


if __name__ == "__main__":
    main()
