"""The LM head's elementwise work on one tile of logits, as functions that `torch.compile` fuses.

Each position has one target, so that finding it is a comparison, which fuses, and not a scatter, which does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from groupwise.model.kernels.compile import run_fused


class Scales(NamedTuple):
    """Logits are `outer * tanh(inner * raw)`, or `inner * raw` without a soft cap.

    They are tensors, so that one kernel serves every temperature.
    """

    inner: Tensor
    outer: Tensor | None


class Softmax(NamedTuple):
    """The state of an online softmax after some tiles. Each tensor is (positions,)."""

    chosen: Tensor  # the target's logit, once its tile has been seen
    peak: Tensor
    total: Tensor  # the sum of e^z, where z is a logit less `peak`
    moment: Tensor  # the sum of z e^z


class TileKernels(NamedTuple):
    """The two functions of a tile. In both, `columns` are the targets, counted from the tile's start."""

    folded: Callable[[Softmax, Tensor, Tensor, Scales], Softmax]  # returns the softmax with one more tile
    # Returns the gradient of the tile, in its dtype. After the tile, `columns` and the scales, it takes the
    # log-normalisers, the entropies, and the gradients of the log-probs and of the entropies.
    gradient: Callable[..., Tensor]


def _folded(state: Softmax, raw: Tensor, columns: Tensor, scales: Scales) -> Softmax:
    return Softmax(*run_fused(_fold, raw, columns, *scales, *state))


def _tile_gradient(raw: Tensor, columns: Tensor, scales: Scales, *by_position: Tensor) -> Tensor:
    return run_fused(_gradient, raw, columns, *scales, *(each.detach() for each in by_position))


COMPILED = TileKernels(_folded, _tile_gradient)


def _fold(
    raw: Tensor, columns: Tensor, inner: Tensor, outer: Tensor | None, chosen: Tensor, peak: Tensor, total: Tensor,
    moment: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    logits = raw.to(inner.dtype) * inner
    if outer is not None:
        logits = logits.tanh() * outer
    new_peak = torch.maximum(peak, logits.amax(1))
    shift, shifted = (peak - new_peak).clamp(min=-1e4), logits - new_peak[:, None]
    return (
        chosen + torch.where(_is_target(raw, columns), logits, 0).sum(1),
        new_peak,
        total * shift.exp() + shifted.exp().sum(1),
        (moment + shift * total) * shift.exp() + (shifted * shifted.exp()).sum(1),
    )


def _gradient(
    raw: Tensor, columns: Tensor, inner: Tensor, outer: Tensor | None, normaliser: Tensor, entropies: Tensor,
    grad_logps: Tensor, grad_entropies: Tensor,
) -> Tensor:  # fmt: skip
    logits, slope = raw.to(inner.dtype) * inner, inner
    if outer is not None:
        logits, slope = logits.tanh() * outer, (1 - logits.tanh().square()) * inner * outer
    logps = logits - normaliser[:, None]
    # d logp / dz = onehot - p, and dH / dz = -p (logp + H).
    factor = grad_logps[:, None] + grad_entropies[:, None] * (logps + entropies[:, None])
    grad = torch.where(_is_target(raw, columns), grad_logps[:, None], 0) - logps.exp() * factor
    return (grad * slope).to(raw.dtype)


def _is_target(raw: Tensor, columns: Tensor) -> Tensor:
    return torch.arange(raw.shape[1], device=raw.device) == columns[:, None]
