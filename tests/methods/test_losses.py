import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import NTXentLoss, SupConLoss

from embryo_dist.methods import losses


def whole(outputs, labels, temperature=0.1):
    return losses.supcon(outputs, labels, slice(0, len(labels)), temperature=temperature, classes=len(labels))


def by_the_formula(outputs, labels, temperature):
    z, terms = F.normalize(outputs.double(), dim=1), []
    for i in range(len(z)):
        others = [a for a in range(len(z)) if a != i]
        denominator = torch.stack([z[i] @ z[a] / temperature for a in others]).logsumexp(0)
        if positives := [p for p in others if labels[p] == labels[i]]:
            terms.append(-sum(z[i] @ z[p] / temperature - denominator for p in positives) / len(positives))
    return sum(terms) / len(terms) if terms else 0 * z.sum()


def random_outputs(count, seed=0, dtype=torch.float64):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()


def assert_same_with_gradient(found, expected, outputs):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, outputs), torch.autograd.grad(expected, outputs))


@pytest.mark.parametrize("seed", range(8))
def test_equals_the_formula_for_random_labels(seed):
    outputs = random_outputs(4 + seed, seed)
    labels = torch.randint(4, (len(outputs),), generator=torch.Generator().manual_seed(seed))
    assert_same_with_gradient(whole(outputs, labels), by_the_formula(outputs, labels, 0.1), outputs)


def test_equals_pytorch_metric_learning():
    outputs, classes, embryos = random_outputs(12), torch.arange(12) % 3, torch.arange(12) // 2
    assert_same_with_gradient(whole(outputs, classes), SupConLoss(0.1)(outputs, classes), outputs)
    assert_same_with_gradient(whole(outputs, embryos, 0.5), NTXentLoss(0.5)(outputs, embryos), outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("labels", [[0] * 6, [0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 1, 2]])
def test_is_right_at_a_very_low_temperature(labels, dtype):
    outputs, labels = random_outputs(6, dtype=dtype), torch.tensor(labels)
    loss = whole(outputs, labels, 0.005)
    assert loss.item() == pytest.approx(by_the_formula(outputs, labels, 0.005).item(), rel=1e-5)
    assert torch.autograd.grad(loss, outputs)[0].isfinite().all()


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_collapsed_outputs_give_the_chance_loss(value):
    assert whole(torch.full((8, 4), value), torch.arange(8) % 2).item() == pytest.approx(
        math.log(7), rel=1e-5
    )


def test_ranks_and_blocks_add_up_to_the_whole(monkeypatch):
    outputs, labels = random_outputs(11), torch.arange(11) % 3
    monkeypatch.setattr(losses, "SIMILARITIES_AT_ONCE", 33)
    shares = [slice(*bounds) for bounds in pairwise([0, 7, 7, 11])]
    parts = [losses.supcon(outputs, labels, mine, temperature=0.1, classes=3) for mine in shares]
    assert_same_with_gradient(sum(parts), by_the_formula(outputs, labels, 0.1), outputs)


def test_a_large_batch_keeps_no_similarity_matrix_for_the_backward_pass():
    kept, outputs = [], random_outputs(8192, dtype=torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: kept.append(saved.numel()) or saved, lambda t: t
    ):
        losses.supcon(outputs, torch.arange(8192) % 2, slice(0, 4096), temperature=0.1, classes=2)
    assert max(kept) == outputs.numel()


def test_cross_entropy_weighs_classes_alike():
    outputs, labels = random_outputs(6)[:, :2], torch.tensor([0, 0, 0, 0, 1, 1])
    weights = torch.tensor([0.75, 1.5], dtype=torch.float64)
    parts = [
        losses.cross_entropy(outputs, labels, mine, class_weights=weights)
        for mine in (slice(0, 1), slice(1, 6))
    ]
    each_class = F.cross_entropy(outputs[:4], labels[:4]), F.cross_entropy(outputs[4:], labels[4:])
    torch.testing.assert_close(sum(parts), sum(each_class) / 2)
