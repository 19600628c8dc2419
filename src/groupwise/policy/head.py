"""The output head, a slice of the vocabulary at a time: no pass holds or keeps tokens x vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_TILE_ELEMENTS = 1 << 20
_MIN_TILE_WIDTH = 256


@dataclass(frozen=True, slots=True)
class Head:
    """A linear layer, then a scale, then a soft cap."""

    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """The layer's output as logits at `temperature`, in float32 or wider. May overwrite `raw`."""
        raw = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.softcap is not None:
            return raw.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return raw if self.scale == temperature else raw.mul_(self.scale / temperature)

    def logits(self, hidden: Tensor) -> Tensor:
        """For sampling, which has one position a row."""
        return self.finish(self.layer(hidden))

    def score(self, hidden: Tensor, nodes: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy of each (node, target) pair. A node that several pairs share is computed once."""
        used, rows = nodes.unique(return_inverse=True)
        used, rows, targets = (index.to(hidden.device) for index in (used, rows, targets))
        logps, entropies = _TiledScores.apply(
            hidden.index_select(0, used), self.layer.weight, self.layer.bias, rows, targets, self, temperature
        )
        return logps, entropies.index_select(0, rows)


class _TiledScores(torch.autograd.Function):
    """Keeps two numbers a position, from which the backward pass rebuilds each tile's probabilities."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, targets: Tensor, head: Head,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        chosen = hidden.new_zeros(len(targets), dtype=dtype)
        peak = hidden.new_full((len(hidden),), torch.finfo(dtype).min, dtype=dtype)
        total, moment = hidden.new_zeros(2, len(hidden), dtype=dtype)  # sums of e^z and z e^z, with z less `peak`
        for tile, logits in _tiles(hidden, weight, bias, head, temperature):
            inside, columns = _locate(targets, tile)
            chosen = torch.where(inside, logits[rows, columns], chosen)
            new_peak = torch.maximum(peak, logits.amax(1))
            shift = (peak - new_peak).clamp_(min=-1e4)
            weights = logits.sub_(new_peak[:, None]).exp()
            moment = (moment + shift * total) * shift.exp() + logits.mul_(weights).sum(1)
            peak, total = new_peak, total * shift.exp() + weights.sum(1)
        entropies = total.log() - moment / total
        ctx.save_for_backward(hidden, weight, bias, rows, targets, peak + total.log(), entropies)
        ctx.head, ctx.temperature = head, temperature
        ctx.set_materialize_grads(False)
        return chosen - peak[rows] - total.log()[rows], entropies

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor | None, grad_entropies: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, normaliser, entropies = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        if grad_logps is None:
            grad_logps = normaliser.new_zeros(len(rows))
        pull = -torch.zeros_like(normaliser).index_add_(0, rows, grad_logps)[:, None]
        grad_hidden = torch.zeros_like(hidden)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None

        for tile, logits in _tiles(hidden, weight, bias, head, temperature):
            slope = None if head.softcap is None else 1 - (logits * (temperature / head.softcap)).square()
            logps = logits.sub_(normaliser[:, None])
            # d logp / dz = onehot - p, and dH / dz = -p (logp + H).
            factor = pull if grad_entropies is None else pull - grad_entropies[:, None] * (logps + entropies[:, None])
            grad = logps.exp_().mul_(factor)
            inside, columns = _locate(targets, tile)
            grad.index_put_((rows, columns), torch.where(inside, grad_logps, 0), accumulate=True)
            if slope is not None:
                grad *= slope
            if head.scale != temperature:
                grad *= head.scale / temperature
            grad = grad.to(hidden.dtype)
            grad_hidden.addmm_(grad, weight[tile])
            if grad_weight is not None:
                torch.mm(grad.T, hidden, out=grad_weight[tile])
            if grad_bias is not None:
                grad_bias[tile] = grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, temperature: float
) -> Iterator[tuple[slice, Tensor]]:
    width = max(_MIN_TILE_WIDTH, _TILE_ELEMENTS // len(hidden) // 64 * 64)
    for start in range(0, len(weight), width):
        tile = slice(start, min(start + width, len(weight)))
        yield tile, head.finish(linear(hidden, weight[tile], None if bias is None else bias[tile]), temperature)


def _locate(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Which targets lie in the tile, and a column for each that is safe to index either way."""
    columns = (targets - tile.start).clamp_(0, tile.stop - tile.start - 1)
    return columns + tile.start == targets, columns
