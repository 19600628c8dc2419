"""The LM head: log-probs and entropies from hidden states, without ever holding tokens x vocabulary logits.

Both passes work on one tile of the vocabulary at a time. On a CPU, the head's and the embedding's gradients are also
added to the existing ones in place, which spares each micro-batch a gradient of vocabulary x width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from groupwise.model.head.supports import decoded, unpacked
from groupwise.model.kernels.fused_head import Scales, Softmax, TileKernels
from groupwise.model.kernels.linear import Product, grad_to_add_to
from groupwise.runtime.device import send

# A CPU's tile stays in its cache. An accelerator's is large enough to hide the cost of launching its kernels.
_CPU_TILE_ELEMENTS, _ACCELERATOR_TILE_ELEMENTS = 1 << 20, 1 << 25
_MIN_TILE_WIDTH = 256
_EXCLUDED = -1e30  # the logit of a token outside the support. Infinity would give NaN where it is multiplied by 0


@dataclass(frozen=True, slots=True)
class Head:
    """A model's LM head: a linear layer, then a scale, then a soft cap."""

    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """Turns the linear layer's output into logits at `temperature`, in float32 or wider. May overwrite `raw`."""
        raw = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.softcap is not None:
            return raw.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return raw if self.scale == temperature else raw.mul_(self.scale / temperature)

    def slope(self, logits: Tensor, temperature: float) -> Tensor | None:
        """Returns the soft cap's derivative at these logits, if there is one."""
        return None if self.softcap is None else 1 - (logits * (temperature / self.softcap)).square()

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns logits over the whole vocabulary. It is meant for sampling, which has one position a sequence."""
        return self.finish(self.layer(hidden))

    def logprobs(
        self,
        hidden: Tensor,
        nodes: Tensor,
        targets: Tensor,
        temperature: float,
        product: Product = linear,
        *,
        fused: TileKernels | None = None,
        supports: Sequence[bytes] = (),
    ) -> tuple[Tensor, Tensor]:
        """Returns the log-prob and entropy of each (node, target) pair, where a node is a row of `hidden`.

        `nodes` and `targets` are on the CPU. A node that several pairs share is computed once. With `fused`, those
        kernels do the elementwise work, and a node is computed once for each of its distinct targets. With `supports`,
        each pair is normalised over its own set of tokens.
        """
        weight, bias = self.layer.weight, self.layer.bias
        if fused and not any(supports):
            pairs, rows = (nodes * len(weight) + targets).unique(return_inverse=True)
            used, rows, targets = (send(x, hidden.device) for x in (pairs // len(weight), rows, pairs % len(weight)))
            logps, entropies = _FusedLogprobs.apply(
                hidden.index_select(0, used), weight, bias, targets, self, temperature, product, fused
            )
            return logps.index_select(0, rows), entropies.index_select(0, rows)
        bits = None
        if any(supports):
            numbers = {each: number for number, each in enumerate(dict.fromkeys(supports))}
            sets = torch.tensor([numbers[each] for each in supports])
            pairs, rows = (nodes * len(numbers) + sets).unique(return_inverse=True)
            used, sets = pairs // len(numbers), send(pairs % len(numbers), hidden.device)
            bits = decoded([*numbers], len(weight), hidden.device).index_select(0, sets)
        else:
            used, rows = nodes.unique(return_inverse=True)
        used, rows, targets = (send(index, hidden.device) for index in (used, rows, targets))
        logps, entropies = _TiledLogprobs.apply(
            hidden.index_select(0, used), weight, bias, rows, targets, self, temperature, product, bits
        )
        return logps, entropies.index_select(0, rows)


class _TiledLogprobs(torch.autograd.Function):
    """Log-probs and entropies by an online softmax over tiles of the vocabulary.

    It saves each position's log-normaliser and entropy instead of its logits, and the backward pass recomputes each
    tile.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, targets: Tensor, head: Head,
        temperature: float, product: Product, bits: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        chosen = hidden.new_zeros(len(targets), dtype=dtype)
        peak = hidden.new_full((len(hidden),), torch.finfo(dtype).min, dtype=dtype)
        total, moment = hidden.new_zeros(2, len(hidden), dtype=dtype)  # sums of e^z and z e^z, with z less `peak`
        for tile, raw in tiles(hidden, weight, bias, product):
            logits = _within(head.finish(raw, temperature), bits, tile)
            inside, columns = _locate(targets, tile)
            chosen = torch.where(inside, logits[rows, columns], chosen)
            new_peak = torch.maximum(peak, logits.amax(1))
            shift = (peak - new_peak).clamp_(min=-1e4)
            weights = logits.sub_(new_peak[:, None]).exp()
            moment = (moment + shift * total) * shift.exp() + logits.mul_(weights).sum(1)
            peak, total = new_peak, total * shift.exp() + weights.sum(1)
        entropies = total.log() - moment / total
        ctx.save_for_backward(hidden, weight, bias, rows, targets, peak + total.log(), entropies)
        ctx.head, ctx.temperature, ctx.product, ctx.bits = head, temperature, product, bits
        ctx.set_materialize_grads(False)
        return chosen - peak[rows] - total.log()[rows], entropies

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor | None, grad_entropies: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, normaliser, entropies = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        if grad_logps is None:
            grad_logps = normaliser.new_zeros(len(rows))
        pull = -torch.zeros_like(normaliser).index_add_(0, rows, grad_logps)[:, None]

        def grad_of(tile: slice, raw: Tensor) -> Tensor:
            logits = head.finish(raw, temperature)
            slope = head.slope(logits, temperature)
            logps = _within(logits, ctx.bits, tile).sub_(normaliser[:, None])
            # d logp / dz = onehot - p, and dH / dz = -p (logp + H).
            factor = pull if grad_entropies is None else pull - grad_entropies[:, None] * (logps + entropies[:, None])
            grad = logps.exp_().mul_(factor)
            inside, columns = _locate(targets, tile)
            grad.index_put_((rows, columns), torch.where(inside, grad_logps, 0), accumulate=True)
            if slope is not None:
                grad *= slope
            if head.scale != temperature:
                grad *= head.scale / temperature
            return grad.to(raw.dtype)

        return *linear_backward(ctx, hidden, weight, bias, grad_of), None, None, None, None, None, None


class _FusedLogprobs(torch.autograd.Function):
    """Computes what `_TiledLogprobs` does for one target a position, with each tile's elementwise work fused."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, temperature: float,
        product: Product, kernels: TileKernels,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        dtype = torch.promote_types(hidden.dtype, torch.float32)

        def full(value: float, *shape: int) -> Tensor:
            return hidden.new_full(shape, value, dtype=dtype)

        cap = head.softcap
        scales = Scales(full(head.scale / (cap or temperature)), full(cap / temperature) if cap else None)
        state = Softmax(*(full(value, len(hidden)) for value in (0, torch.finfo(dtype).min, 0, 0)))
        for tile, raw in tiles(hidden, weight, bias, product):
            state = kernels.folded(state, raw, targets - tile.start, scales)
        log_total = state.total.log()
        entropies = log_total - state.moment / state.total
        ctx.save_for_backward(hidden, weight, bias, targets, state.peak + log_total, entropies)
        ctx.head, ctx.scales, ctx.product, ctx.kernels = head, scales, product, kernels
        return state.chosen - state.peak - log_total, entropies

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor, grad_entropies: Tensor) -> tuple[Tensor | None, ...]:
        """An output that the loss does not use has a gradient of zeros, so every objective runs the same kernel."""
        hidden, weight, bias, targets, normaliser, entropies = ctx.saved_tensors

        def grad_of(tile: slice, raw: Tensor) -> Tensor:
            columns = targets - tile.start
            return ctx.kernels.gradient(raw, columns, ctx.scales, normaliser, entropies, grad_logps, grad_entropies)

        return *linear_backward(ctx, hidden, weight, bias, grad_of), None, None, None, None, None


def linear_backward(
    ctx: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grad_of: Callable[[slice, Tensor], Tensor],
    vocabulary: int | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of the linear layer's inputs. `grad_of` turns a tile of its output into its gradient."""
    grad_hidden = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
    existing = grad_weight = grad_bias = None
    if ctx.needs_input_grad[1]:
        existing = grad_to_add_to(ctx.head.layer.weight)
        grad_weight = torch.zeros_like(weight) if existing is None else existing
    if bias is not None and ctx.needs_input_grad[2]:
        grad_bias = torch.zeros_like(bias)
    for tile, raw in tiles(hidden, weight, bias, ctx.product, vocabulary):
        grad = grad_of(tile, raw)
        grad_hidden += ctx.product(grad, weight[tile].T)
        if grad_weight is not None:
            grad_weight[tile].add_(ctx.product(grad.T, hidden.T))
        if grad_bias is not None:
            grad_bias[tile] = grad.sum(0)
    return grad_hidden, grad_weight if existing is None else None, grad_bias


def tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, product: Product, vocabulary: int | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Yields each tile's slice of the first `vocabulary` tokens, or of all, and the linear layer's output for it."""
    vocabulary = vocabulary or len(weight)
    elements = _CPU_TILE_ELEMENTS if hidden.is_cpu else _ACCELERATOR_TILE_ELEMENTS
    # `product` may widen a tile of a 16-bit weight, and with few positions one tile would be the whole of it.
    height = max(hidden.shape) if weight.itemsize < 4 else len(hidden)
    width = max(_MIN_TILE_WIDTH, elements // height // 64 * 64)
    for start in range(0, vocabulary, width):
        tile = slice(start, min(start + width, vocabulary))
        raw = product(hidden, weight[tile], None if bias is None else bias[tile])
        if raw.itemsize < hidden.itemsize:
            hidden = hidden.to(raw.dtype)  # once, where `product` would round it for every tile
        yield tile, raw


def _within(logits: Tensor, bits: Tensor | None, tile: slice) -> Tensor:
    return logits if bits is None else logits.masked_fill_(~unpacked(bits, tile), _EXCLUDED)


def _locate(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Returns which targets lie in the tile, and a column for each that is safe to index either way."""
    columns = (targets - tile.start).clamp_(0, tile.stop - tile.start - 1)
    return columns + tile.start == targets, columns


@contextmanager
def sparse_embedding_grad(embedding: nn.Module) -> Iterator[None]:
    """Makes the embedding's gradient sparse within the block, if there is a dense one to add it to."""
    if not isinstance(embedding, nn.Embedding) or grad_to_add_to(embedding.weight) is None:
        yield
        return
    before, embedding.sparse = embedding.sparse, True
    try:
        yield
    finally:
        embedding.sparse = before
