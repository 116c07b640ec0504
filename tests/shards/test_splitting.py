import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from embryo_dist.shards.splitting import assign_folds, assign_splits, link_patients


def cohort(patients, seed, most_embryos=10):
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), random.integers(1, most_embryos + 1, patients))
    return pd.DataFrame({
        "patient": [f"P{n}" for n in patient],
        "hpi": np.nan,
        "split": "",
        "viability": np.where(random.random(len(patient)) < random.random(patients)[patient], "yes", "no"),
        "quality": random.choice(["high", "low", "rare", ""], len(patient), p=[0.3, 0.3, 0.05, 0.35]),
    })  # fmt: skip


def split(samples, seed=0):
    return assign_splits(samples, samples["patient"], ["quality", "viability"], seed, test_is_fixed=False)


@pytest.mark.parametrize("seed", range(5))
def test_every_class_is_shared_out_as_in_the_paper(seed):
    samples = cohort(500, seed)
    chosen = split(samples, seed)
    assert chosen.groupby(samples["patient"]).nunique().max() == 1
    for column in ("viability", "quality"):
        shares = pd.crosstab(samples[column], chosen, normalize="index").drop("", errors="ignore")
        np.testing.assert_allclose(
            shares[["train", "val", "test"]], [[0.765, 0.085, 0.15]] * len(shares), atol=0.02
        )


def test_a_class_of_three_patients_reaches_every_split():
    for seed in range(30):
        samples = cohort(20, seed, most_embryos=3).assign(quality="low")
        samples.loc[samples["patient"].isin(["P0", "P1", "P2"]), "quality"] = "high"
        chosen = split(samples, seed)
        for column in ("quality", "viability"):
            assert (pd.crosstab(samples[column], chosen) > 0).sum().sum() == 6, (seed, column)


@pytest.mark.parametrize("patients", [130, 200, 600])
@pytest.mark.parametrize("seed", range(4))
def test_other_labels_keep_nine_in_ten_test_patients(patients, seed):
    samples = cohort(patients, seed)
    random = np.random.default_rng(seed)
    corrected = samples.assign(viability=random.permutation(samples["viability"]), quality="")
    more = samples.assign(**{name: random.integers(12, size=len(samples)).astype(str) for name in "abc"})
    tested = []
    for table, labels in ((samples, []), (corrected, []), (more, [*"abc"])):
        chosen = assign_splits(
            table, table["patient"], ["quality", "viability", *labels], 0, test_is_fixed=False
        )
        tested.append(set(table["patient"][chosen == "test"]))
    for one, other in itertools.permutations(tested, 2):
        assert len(one & other) >= 0.9 * len(one)


@pytest.mark.parametrize(("patients", "expected"), [(1, "train"), (2, "test train"), (3, "test train val")])
def test_the_smallest_sets_fill_train_then_test(patients, expected):
    assert sorted(set(split(cohort(patients, 0)))) == expected.split()


def test_ids_that_may_be_one_patient_are_linked():
    names = ["P012", "p-12", "12-034", "12034", "1-23", "12-3"]
    groups = link_patients(pd.DataFrame({"patient": names}))
    assert pd.factorize(groups)[0].tolist() == [0, 0, 1, 1, 2, 3]


def test_the_split_depends_on_the_seed_and_not_on_the_order():
    samples = cohort(40, 0)
    assert split(samples.sample(frac=1, random_state=0)).sort_index().equals(split(samples))
    assert not split(samples, seed=1).equals(split(samples))


@pytest.mark.parametrize("seed", range(5))
def test_linked_patients_are_the_connected_components(seed):
    patient, image = np.random.default_rng(seed).integers(0, 100, (2, 120))
    groups = link_patients(pd.DataFrame({"patient": patient.astype(str), "digest": image.astype(str)}))
    _, component = connected_components(coo_array((np.ones(120), (patient, 100 + image)), (200, 200)))
    assert (pd.factorize(groups)[0] == pd.factorize(component[patient])[0]).all()


@pytest.mark.parametrize("folds", [2, 5, 10])
def test_folds_share_out_every_class_evenly(folds):
    samples = cohort(500, folds)
    dealt = assign_folds(samples, samples["patient"], ["quality", "viability"], folds)
    assert samples.assign(fold=dealt).groupby("patient")["fold"].nunique().max() == 1
    for column in ("viability", "quality"):
        shares = pd.crosstab(samples[column], dealt, normalize="index").drop("", errors="ignore")
        np.testing.assert_allclose(shares, np.full((len(shares), folds), 1 / folds), atol=0.02)
