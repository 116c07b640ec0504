"""How many scores `predict` withholds: of a model's own test embryos, and of wrong images in their place.

    python -m benchmarks.outliers OUT [REAL ...]

It always measures the demo's model. Each REAL is FOLDER=TASK, where the folder has images/ and labels.csv.
"""

import argparse
import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from sklearn.datasets import load_sample_images

import embryo_dist as ed
from embryo_dist.inference.predict import OUTLIER
from embryo_dist.synthetic.cohort import PATTERN
from embryo_dist.tables import read_table

PHOTOGRAPHS = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in load_sample_images().images]


def photograph(frame: np.ndarray, random: np.random.Generator) -> np.ndarray:
    top, left, side = random.integers((0, 0, 160), (100, 300, 320))
    part = PHOTOGRAPHS[random.integers(len(PHOTOGRAPHS))][top : top + side, left : left + side]
    return cv2.resize(part, frame.shape[::-1])


CHANGES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "own": lambda frame, _: frame,
    "noise": lambda frame, random: random.integers(0, 256, frame.shape, np.uint8),
    "inverted": lambda frame, _: 255 - frame,
    "photographs": photograph,
    "a third of the light": lambda frame, _: frame // 3,
}


def measure(run: Path, title: str, frames: dict[str, dict[str, Path]], pattern: str) -> None:
    """`frames` has each embryo's files, by the names to give them."""
    folder, change = run.parent / "changed" / title, CHANGES.get(title, CHANGES["own"])
    for number, (embryo, files) in enumerate(frames.items()):
        (folder / embryo).mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            frame = change(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE), np.random.default_rng(number))
            cv2.imwrite(str(folder / embryo / f"{name}.png"), frame)
    options = {"images": folder, "pattern": pattern, "keep_empty": True, "out": folder.with_suffix(".csv")}
    with contextlib.redirect_stdout(io.StringIO()):
        table = ed.predict(ed.PredictConfig(runs=[run], **options))
    unscored, outliers = table["score"].isna().sum(), (table["reason"] == OUTLIER).sum()
    print(f"{run.parent.name}, {title}: no score for {unscored} of {len(table)}, {outliers} as outliers")


def tested(run: Path) -> list[str]:
    return list(read_table(run / "predictions.csv").query("split == 'test'")["embryo"])


def measure_demo(out: Path) -> None:
    ed.demo(ed.DemoConfig(out=out, wandb="disabled"))

    def day_5_names(hpi: float) -> dict[str, dict[str, Path]]:
        return {
            embryo: {
                f"115h{file.stem.partition('h')[2]}": file
                for file in (out / "frames" / embryo).iterdir()
                if abs(float(file.stem.partition("h")[0]) - hpi) < 1
            }
            for embryo in tested(out / "run")
        }

    for title in (*CHANGES, "day 4"):
        frames = day_5_names(90 if title == "day 4" else 115)
        measure(out / "run", title, frames, PATTERN.replace(".jpg", ".png"))


def measure_real(folder: Path, task: str, out: Path) -> None:
    labels, shards = folder / "labels.csv", out / "shards"
    group_by = "patient" if "patient" in read_table(labels) else "embryo"
    ed.build_shards(ed.BuildConfig(images=folder / "images", labels=labels, group_by=group_by, out=shards))
    frozen = {"backbone": "resnet18.tv_in1k", "unfreeze": 0, "wandb": "disabled"}
    ed.train(ed.TrainConfig(data=shards, task=task, out=out / "run", **frozen))
    frames = {embryo: {"0": next(folder.glob(f"images/{embryo}.*"))} for embryo in tested(out / "run")}
    for title in CHANGES:
        measure(out / "run", title, frames, "{embryo}/0.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("real", nargs="*")
    options = parser.parse_args()
    measure_demo(options.out / "demo")
    for folder, _, task in (real.rpartition("=") for real in options.real):
        measure_real(Path(folder), task, options.out / Path(folder).name)


if __name__ == "__main__":
    main()
