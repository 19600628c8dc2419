"""Numerically guarded operations that the objective is built from: clamps, a capped exp and masked reductions."""

import torch
from torch import Tensor

MAX_EXPONENT = 20.0


def at_most(values: Tensor, bound: float) -> Tensor:
    """Clamps from above. A value exactly on the bound keeps its gradient; one past it has none."""
    return torch.where(values > bound, bound, values)


def at_least(values: Tensor, bound: float) -> Tensor:
    """Clamps from below, with the gradient rule of `at_most`."""
    return torch.where(values < bound, bound, values)


def capped_exp(exponent: Tensor) -> Tensor:
    """Returns exp(min(exponent, MAX_EXPONENT)). Capping the result instead would leave a NaN in the backward pass."""
    return at_most(exponent, MAX_EXPONENT).exp()


def row_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sums each row over the positions where `mask` is set: (B, T) -> (B, 1)."""
    return torch.where(mask, values, 0).sum(1, keepdim=True)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Averages each row over the positions where `mask` is set: (B, T) -> (B, 1). An empty row gives 0."""
    return row_sum(values, mask) / mask.sum(1, keepdim=True).clamp(min=1)


def sample_std(values: Tensor) -> float:
    """Returns the standard deviation with Bessel's correction (n - 1), or 0 for fewer than two values."""
    return float(values.std()) if len(values) > 1 else 0.0
