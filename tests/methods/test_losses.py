import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import NTXentLoss, SupConLoss

import embryo_dist
from embryo_dist.config.training import Recipe
from embryo_dist.distributed.launch import launch
from embryo_dist.methods import losses
from embryo_dist.methods.ce import CrossEntropy
from embryo_dist.targets.target import Levels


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
    outputs, labels = torch.randn(8, 2, generator=torch.Generator().manual_seed(0)), np.repeat([0, 1], [6, 2])
    method = CrossEntropy(Recipe(), [Levels(labels, np.eye(2))], outputs.device)
    parts = [method.loss(outputs, torch.tensor(labels)[:, None], mine) for mine in (slice(0, 3), slice(3, 8))]
    each = -outputs.log_softmax(1)[range(8), labels]
    torch.testing.assert_close(sum(parts), (each[:6].mean() + each[6:].mean()) / 2)


@pytest.mark.parametrize("values", [[-7, 2**60, 2**60 + 1], [0.5, 0.25, -1.0], [True, False]])
def test_the_module_takes_any_labels(values):
    outputs, classes = random_outputs(12), torch.arange(12) % len(values)
    found = embryo_dist.SupConLoss(0.2)(outputs, torch.tensor(values)[classes])
    assert_same_with_gradient(found, SupConLoss(0.2)(outputs, classes), outputs)


def test_the_module_keeps_full_precision_under_autocast_and_checks_shapes():
    outputs, labels = random_outputs(6, dtype=torch.float32), torch.arange(6) % 2
    with torch.autocast("cpu", torch.bfloat16):
        found = embryo_dist.SupConLoss()(outputs, labels)
    assert found == whole(outputs, labels)
    with pytest.raises(ValueError, match="concatenate the views"):
        embryo_dist.SupConLoss()(outputs.view(3, 2, -1), labels[:3])


def under_ddp(splits, world):
    """Each rank's loss and raw gradient, beside those of one process. One class lies on rank 1 alone."""
    inputs, labels = random_outputs(11).detach(), torch.tensor([-3, 900, -3, 900, 900, -3, 5, -3, 5, 900, 5])
    for split in splits:
        torch.manual_seed(0)
        layer, mine = torch.nn.Linear(16, 4).double(), [slice(split), slice(split, None)][world.rank]
        expected = SupConLoss(0.1)(layer(inputs), labels)
        (gradient,) = torch.autograd.grad(expected, layer.weight)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        loss = embryo_dist.SupConLoss()(model(inputs[mine]), labels[mine])
        loss.backward()
        found = world.all_gather((loss.item(), layer.weight.grad.tolist()))
        yield {"found": found, "loss": expected.item(), "gradient": gradient.tolist()}


def test_the_module_under_ddp_gives_the_loss_and_gradient_of_one_process():
    lines = list(launch(under_ddp, [4, 0, 11], 2))
    assert len(lines) == 3
    for line in lines:
        first, second = line["found"]
        assert first == second
        torch.testing.assert_close(first, (line["loss"], line["gradient"]), rtol=1e-12, atol=1e-12)
