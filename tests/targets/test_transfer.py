import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from embryo_dist.targets.transfer import Transfer
from embryo_dist.training.readout import Examples, calibrate, fit_readout

TARGET = Transfer(name="t", classes=("no", "yes"), transfer="transfer")


def cell(count, size, exact=True):
    if count == 0 or (count == size and (exact or size == 1)):
        return "yes" if count else "no"
    return f"{count} of {size}" if exact else f"1+ of {size}"


def table(sizes, counts, exact):
    """Two transfers a patient, numbered from 1."""
    owner = np.repeat(np.arange(len(sizes)), sizes)
    cells = np.array([cell(*each, exact) for each in zip(counts, sizes, strict=True)])
    return pd.DataFrame(
        {"patient": owner // 2, "transfer": (owner % 2 + 1).astype(str), "t": cells[owner]}
    ), owner


def enumerated(probabilities, allowed):
    return sum(
        math.prod(p if implants else 1 - p for p, implants in zip(probabilities, outcome, strict=True))
        for outcome in itertools.product([0, 1], repeat=len(probabilities))
        if sum(outcome) in allowed
    )


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_the_likelihood_equals_an_enumeration_of_outcomes(seed, exact):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 6, 12)
    counts = random.integers(0, sizes + 1)
    samples, owner = table(sizes, counts, exact)
    log_odds = torch.tensor(random.normal(0, 2, len(owner)), requires_grad=True)
    expected = sum(
        enumerated(log_odds[owner == index].sigmoid(), [count] if exact or not count else range(1, 6)).log()
        for index, count in enumerate(counts)
    )
    order = random.permutation(len(owner))
    found = TARGET.log_likelihood(samples.iloc[order])(log_odds[order]).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, log_odds), torch.autograd.grad(expected, log_odds))


def test_an_absent_embryo_counts_as_an_average_transferred_one():
    samples = pd.DataFrame({"patient": range(5), "transfer": [*"1111", ""], "t": ["1 of 2", *["no"] * 4]})
    found = TARGET.log_likelihood(samples)(torch.tensor([1.0, 0, 0, 0, 0]))
    assert found[-1].exp().item() == pytest.approx(enumerated([expit(1), (0.5 + 0.5) / (4 + 1)], [1]))
    assert len(TARGET.transfers(samples)[0]) == 4


def cohort(random, transfers, exact):
    """Four in five transfers are of two embryos. Also returns each embryo's true probability."""
    sizes = 1 + (random.random(transfers) < 0.8)
    features = random.normal(size=(sizes.sum(), 8))
    truth = expit(features[:, :4].sum(1) / 2 - 0.7)
    counts = np.add.reduceat((random.random(len(truth)) < truth).astype(int), sizes.cumsum() - sizes)
    return Examples({"images": features}, table(sizes, counts, exact)[0]), truth


@pytest.mark.parametrize("exact", [True, False], ids=["counts", "pregnancies"])
def test_using_the_pairs_beats_dropping_them(exact):
    random, errors = np.random.default_rng(0), []
    test, truth = cohort(random, 2000, exact)
    for _ in range(20):
        train, val = (cohort(random, transfers, exact)[0] for transfers in (400, 100))
        for drop in (False, True):
            fit, held = (each.take(~(drop & np.isnan(TARGET.labels(each.samples)))) for each in (train, val))
            readout = fit_readout(TARGET, "images", fit)
            readout, _ = calibrate([readout], Examples({"images": readout.logits(held)}, held.samples))
            errors.append(np.sqrt(np.mean((readout.scores(test).score - truth) ** 2)))
    used, dropped = np.reshape(errors, (-1, 2)).T
    print(f"RMS error: pairs used {used.mean():.3f}, dropped {dropped.mean():.3f}")
    assert used.mean() < 0.8 * dropped.mean() and used.mean() < 0.09


def test_an_uncalibrated_threshold_is_the_rate_of_implantation():
    train, truth = cohort(np.random.default_rng(0), 1000, exact=True)
    assert fit_readout(TARGET, "images", train).target.threshold == pytest.approx(truth.mean(), abs=0.03)
