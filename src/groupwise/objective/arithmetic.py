"""The few guarded operations that the objective is written in."""

import torch
from torch import Tensor

MAX_EXPONENT = 20.0


def at_most(values: Tensor, bound: float) -> Tensor:
    """A value exactly on the bound keeps its gradient; one past it has none."""
    return torch.where(values > bound, bound, values)


def at_least(values: Tensor, bound: float) -> Tensor:
    return torch.where(values < bound, bound, values)


def capped_exp(exponent: Tensor) -> Tensor:
    """Capping the result instead would leave a NaN in the backward pass."""
    return at_most(exponent, MAX_EXPONENT).exp()


def row_sum(values: Tensor, mask: Tensor) -> Tensor:
    """(B, T) -> (B, 1), over the positions where `mask` is set."""
    return torch.where(mask, values, 0).sum(1, keepdim=True)


def row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """(B, T) -> (B, 1). A mean over nothing is 0."""
    return row_sum(values, mask) / mask.sum(1, keepdim=True).clamp(min=1)


def sample_std(values: Tensor) -> float:
    """Divides by the count minus one; 0 for fewer than two values."""
    return float(values.std()) if len(values) > 1 else 0.0
