"""The methods with ordered levels, blanks and several targets."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embryo_dist.config.training import Recipe
from embryo_dist.methods import losses
from embryo_dist.methods.ce import CrossEntropy
from embryo_dist.methods.supcon import SupCon
from embryo_dist.targets import ordered
from embryo_dist.targets.target import Levels
from tests.methods.test_losses import assert_same_with_gradient, random_outputs
from tests.training.stepping import default_dtype

RECIPE, CPU = Recipe(batch_size=6, temperature=0.2), torch.device("cpu")
AFFINITIES = [ordered.affinity(5), np.eye(2), ordered.affinity(9)]


def batch(seed):
    """Two views of six samples. The first target has no blanks, and with seed 0 the last has no label."""
    random = np.random.default_rng(seed)
    targets = [
        Levels(random.permutation(np.arange(40) % (len(affinity) + blanks)), affinity)
        for affinity, blanks in zip(AFFINITIES, (0, 1, 1), strict=True)
    ]
    labels = np.column_stack([each.indices[:6] for each in targets])
    labels[: 2 if seed else 6, 2] = 9
    return targets, torch.tensor(labels).repeat_interleave(2, 0)


def supcon_loop(outputs, levels, affinity):
    z, terms = F.normalize(outputs, dim=1), []
    labelled = [i for i in range(len(z)) if levels[i] < len(affinity)]
    for i in labelled:
        others = [a for a in labelled if a != i]
        log_chances = torch.stack([z[i] @ z[a] / RECIPE.temperature for a in others]).log_softmax(0)
        weights = torch.tensor([affinity[levels[i], levels[a]] for a in others])
        terms.append(-(weights * log_chances).sum() / weights.sum())
    return sum(terms) / max(len(terms), 1)


def in_parts(method, outputs, labels):
    return sum(method.loss(outputs, labels, mine) for mine in (slice(0, 7), slice(7, 7), slice(7, 12)))


@pytest.mark.parametrize("seed", range(6))
def test_supcon_equals_a_loop_in_which_blanks_have_no_part(seed, monkeypatch):
    monkeypatch.setattr(losses, "SIMILARITIES_AT_ONCE", 36 if seed % 2 else 1000)
    (targets, labels), outputs = batch(seed), random_outputs(12, seed)
    expected = (
        sum(supcon_loop(outputs, *each) for each in zip(labels.T.tolist(), AFFINITIES, strict=True)) / 3
    )
    assert_same_with_gradient(in_parts(SupCon(RECIPE, targets, CPU), outputs, labels), expected, outputs)


@pytest.mark.parametrize("seed", range(3))
def test_cross_entropy_equals_a_loop_over_soft_labels(seed):
    (targets, labels), outputs, expected = batch(seed), random_outputs(12, seed), 0
    for target, levels, logits in zip(targets, labels.T.tolist(), outputs.split([5, 2, 9], 1), strict=True):
        for level, row in zip(levels, logits, strict=True):
            if level < len(row):
                soft = torch.tensor(target.affinity[level] / target.affinity[level].sum())
                expected += F.cross_entropy(row, soft) * 40 / len(row) / (target.indices == level).sum()
    with default_dtype(torch.float64):
        method = CrossEntropy(RECIPE, targets, CPU)
    assert_same_with_gradient(in_parts(method, outputs, labels), expected / 12 / 3, outputs)


def test_the_chance_loss_is_that_of_the_labelled_views():
    method = SupCon(RECIPE, [Levels(np.array([0, 1, 2] * 2), np.eye(2))], CPU)
    collapsed = method.loss(torch.ones(12, 4), torch.tensor([[0], [1], [2]] * 4), slice(0, 12))
    assert method.constants["chance_loss"] == pytest.approx(collapsed.item()) == pytest.approx(math.log(7))


@pytest.mark.parametrize("kind", [SupCon, CrossEntropy])
def test_a_loss_never_reads_a_value_on_the_host(kind):
    """As in a CUDA graph. Meta tensors have no values, so a wait for one, or a shape from one, raises."""
    targets, labels = batch(1)
    outputs = torch.empty(12, 16, device="meta", requires_grad=True)
    kind(RECIPE, targets, outputs.device).loss(outputs, labels.to("meta"), slice(2, 8)).backward()
    assert outputs.grad.shape == outputs.shape
