"""How often the out-of-fold intervals cover chance, when the labels have nothing to do with the features.

python -m benchmarks.chance [SEEDS]

Features and labels are synthetic, and a patient's embryos share half of the variance of each. The folds, the
readouts and the intervals are those of `crossval --unfreeze 0`.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd

from embryo_dist.data.folds import deal
from embryo_dist.evaluation.folds import within_folds
from embryo_dist.evaluation.metrics import measure
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.numeric import Numeric
from embryo_dist.targets.ordinal import Ordinal
from embryo_dist.targets.scores import Scores
from embryo_dist.training.readout import Examples, calibrate, cross_fit, fit_readout

TARGETS = {
    "binary": (Binary(name="y", classes=("0", "1")), [0.3]),
    "ordinal": (Ordinal(name="y", classes=("0", "1", "2")), [-0.6, 0.5]),
    "numeric": (Numeric(name="y"), None),
}
"""Each with the cuts that turn a normal number into its label."""
WIDTH = 32


def out_of_fold(kind: str, seed: int, patients: int, folds: int, clinics: bool) -> Scores:
    """With `clinics`, the folds are given, and differ in how good their embryos are."""
    (target, cuts), random = TARGETS[kind], np.random.default_rng(seed)
    owner = np.repeat(np.arange(patients), random.integers(1, 6, patients))
    drawn = (
        random.normal(size=(patients, WIDTH + 1))[owner] + random.normal(size=(len(owner), WIDTH + 1))
    ) / 2**0.5
    merit = drawn[:, 0] + clinics * np.linspace(-0.5, 0.5, folds)[owner % folds]
    samples = pd.DataFrame({
        "patient": [f"p{number}" for number in owner],
        "hpi": np.nan,
        "y": (np.digitize(merit, cuts) if cuts else merit).astype(str),
    })  # fmt: skip
    fold = owner % folds if clinics else deal(samples, samples["patient"], ["y"], folds).to_numpy()
    examples, outputs = Examples({"images": drawn[:, 1:]}, samples), np.zeros((len(owner), target.width))
    for held in (fold == number for number in range(folds)):
        train = examples.take(~held)
        readout, _ = calibrate([fit_readout(target, "images", train)], cross_fit(target, train))
        outputs[held] = readout.scores(examples.take(held)).outputs
    return replace(Scores.of(target, samples, outputs), samples=samples.assign(fold_=fold))


def coverage(
    kind: str, seeds: int, patients: int = 60, folds: int = 5, clinics: bool = False
) -> pd.DataFrame:
    """Of the `pooled` AUC or concordance, and of that `within` folds: its `mean`, and the share `covered`."""
    rows = []
    for seed in range(seeds):
        scores = out_of_fold(kind, seed, patients, folds, clinics)
        both = {"pooled": (measure(scores), scores.target.metric), "within": (within_folds(scores), "mean")}
        for name, (found, metric) in both.items():
            low, high = found["intervals"][metric]
            rows.append({"figure": name, "mean": found[metric], "covered": low <= 0.5 <= high})
    return pd.DataFrame(rows).groupby("figure").mean()


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 100
    for patients, clinics in ((60, False), (200, False), (60, True)):
        for kind in TARGETS:
            found = coverage(kind, seeds, patients, clinics=clinics)
            figures = (f"{name} {mean:.3f}, covered {share:.0%}" for name, mean, share in found.itertuples())
            print(
                f"{kind}, {patients} patients, by {'clinic' if clinics else 'patient'}: {'; '.join(figures)}",
                flush=True,
            )
