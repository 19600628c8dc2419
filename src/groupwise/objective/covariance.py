"""Selects tokens for Clip-Cov and KL-Cov. Those whose advantage and log-prob covary most lower the entropy fastest."""

import math
from random import Random

import torch
from torch import Tensor


def covariances(logps: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
    """Returns (A - mean A)(logp - mean logp) per token, with means over the valid tokens (Cui et al. 2025)."""
    return (advantages - advantages[mask].mean()) * (logps - logps[mask].mean())


def largest(values: Tensor, mask: Tensor, share: float) -> Tensor:
    """Returns a mask of the `share` of valid tokens with the largest values. Ties go to the earlier token."""
    order = values[mask].argsort(descending=True, stable=True)
    return _marked(mask, order[: _count(mask, share)].tolist())


def drawn(candidates: Tensor, mask: Tensor, share: float) -> Tensor:
    """Returns a mask of random `candidates`, up to `share` of the valid tokens.

    The step's token counts are the seed, so that the objective holds no state and runs are reproducible.
    """
    count = int(candidates.sum())
    random = Random(f"{count}/{int(mask.sum())}")
    return _marked(candidates, random.sample(range(count), min(count, _count(mask, share))))


def _count(mask: Tensor, share: float) -> int:
    return max(math.floor(round(share * int(mask.sum()), 7)), 1)


def _marked(among: Tensor, places: list[int]) -> Tensor:
    flags = among.new_zeros(int(among.sum()))
    flags[places] = True
    return torch.zeros_like(among).masked_scatter(among, flags)
