"""The likelihood of a count of successes among independent trials, each with a probability of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor


def log_probability_of_counts(probabilities: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """For each row of `probabilities` [groups, trials], that from `least` to `most` of its trials succeed.

    This is the Poisson binomial distribution. Pad a smaller group with zeros.
    """
    counts = torch.arange(probabilities.shape[1] + 1)
    so_far = (counts == 0).to(probabilities.dtype).expand(len(probabilities), -1)  # [groups, counts]
    for trial in probabilities.T[:, :, None]:
        so_far = so_far * (1 - trial) + F.pad(so_far[:, :-1], (1, 0)) * trial
    allowed = (least[:, None] <= counts) & (counts <= most[:, None])
    return (so_far * allowed).sum(1).log()
