"""Draws each row's next token from logits, with temperature, repetition penalty, top-k, top-p and min-p.

It is only tensor operations of fixed shapes, so a CUDA graph can capture it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError
from groupwise.model.head.supports import packed
from groupwise.model.kernels.cpu.draw import drawn
from groupwise.types import Filters

_BLOCK = 256
_DIGIT_BITS = 10  # three such digits cover a float32 from 0 to 1


class NotFinite(GroupwiseError):
    def __init__(self, message: str = "") -> None:
        super().__init__(message or "The model's logits are not finite. If training caused it, lower learning_rate.")


class Draws(NamedTuple):
    """A token for each row, with its log-prob: after temperature, before the penalty, and among the `kept` tokens."""

    tokens: Tensor
    logps: Tensor
    kept: Tensor | None = None  # the bits of the tokens that passed the filters, if the settings correct for those


def draw(
    logits: Tensor, draws: Tensor, settings: SamplingParams, banned: Tensor | None = None, seen: Tensor | None = None
) -> Draws:
    """Draws a token for each row of `logits`.

    Args:
        draws: (rows,), uniform in [0, 1), in float64.
        banned: the token ids that are never drawn.
        seen: like `logits`, the tokens that the repetition penalty (Keskar et al. 2019) applies to.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    temperature = settings.temperature or 1.0
    shaped = logps = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    if seen is not None:
        penalised = torch.where(logits < 0, logits * settings.repetition_penalty, logits / settings.repetition_penalty)
        shaped = (torch.where(seen, penalised, logits) / temperature).log_softmax(-1)
    if banned is not None:  # like a filter, this leaves the log-probs of the other tokens alone
        shaped.index_fill_(1, banned, -math.inf)
    if settings.temperature == 0:
        return Draws(tokens := shaped.argmax(-1), logps.gather(1, tokens[:, None])[:, 0])
    weights = filtered(shaped.exp() if banned is None else shaped.softmax(-1), settings.filters)
    tokens = _invert(weights, draws[:, None])
    chosen = logps.gather(1, tokens)[:, 0]
    if not settings.corrects_filters:
        return Draws(tokens[:, 0], chosen)
    kept = weights > 0
    return Draws(tokens[:, 0], chosen - torch.where(kept, logps, -math.inf).logsumexp(-1), packed(kept))


def draw_on_cpu_kernels(
    logits: Tensor, draws: Tensor, settings: SamplingParams, banned: Tensor | None = None, seen: Tensor | None = None
) -> Draws:
    """Does the same as `draw`, in one kernel unless it is greedy or has a filter or a penalty."""
    if seen is not None or settings.has_filters or not (temperature := settings.temperature):
        return draw(logits, draws, settings, banned, seen)
    if banned is None:
        return Draws(*drawn(logits, draws, temperature))
    tokens, logps = drawn(logits.index_fill(1, banned, -math.inf), draws, temperature)
    normalisers = logits.gather(1, tokens[:, None])[:, 0] / temperature - logps  # of the tokens that may be drawn
    return Draws(tokens, logps - softplus((logits[:, banned] / temperature).logsumexp(1) - normalisers))


def filtered(probs: Tensor, filters: Filters) -> Tensor:
    """Applies top-k, then top-p, then min-p, as transformers does. The result is not renormalised."""
    if 0 < filters.top_k < probs.shape[-1]:
        top = probs.topk(filters.top_k, sorted=False)
        probs = torch.zeros_like(probs).scatter_(-1, top.indices, top.values)
    if filters.top_p < 1:
        probs = torch.where(_in_the_nucleus(probs.float(), filters.top_p), probs, 0)
    if filters.min_p > 0:
        probs = torch.where(probs < filters.min_p * probs.amax(-1, keepdim=True), 0, probs)
    return probs


def _in_the_nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Marks the likeliest tokens that together reach `top_p` of the mass. Of equal ones, the first are taken.

    It finds the least probability among them by radix selection, in place of a sort: positive floats are ordered as
    their bits are, so a histogram of the mass over some of the bits fixes those.
    """
    bits, mass, digits = probs.view(torch.int32), probs.double(), 1 << _DIGIT_BITS
    missing = top_p * mass.sum(-1, keepdim=True)  # after the tokens that are likelier than those still in `mass`
    for shift in range(2 * _DIGIT_BITS, -1, -_DIGIT_BITS):
        digit = (~bits >> shift & digits - 1).long()  # inverted, so that the likeliest come first
        histogram = mass.new_zeros(len(mass), digits).scatter_add_(1, digit, mass)
        ends = histogram.cumsum(-1)
        chosen = (ends < torch.minimum(missing, ends[:, -1:])).sum(-1, keepdim=True)
        missing = missing - (ends - histogram).gather(1, chosen)
        mass = torch.where(digit == chosen, mass, 0)
    least = mass.amax(-1, keepdim=True)
    return (probs > least) | ((mass > 0) & (mass.cumsum(-1) - mass < missing))


def _invert(weights: Tensor, draws: Tensor) -> Tensor:
    """Returns the token for each uniform draw by inverse-CDF sampling: first its block of tokens, then within that."""
    vocabulary = weights.shape[1]
    blocks = (pad(weights, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else weights).unflatten(1, (-1, _BLOCK))
    block, share = _locate(blocks.sum(-1), draws)
    column, _ = _locate(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK)), share[..., None])
    return (block * _BLOCK + column[..., 0]).clamp_(max=vocabulary - 1)


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the entry in which each draw falls, and how far into it. An entry of weight 0 is never chosen."""
    ends = weights.cumsum(-1, dtype=torch.float64)  # float32 sums would lose the rarest tokens
    places = draws * ends[..., -1:]
    entries = torch.searchsorted(ends, places, right=True).clamp_(max=weights.shape[-1] - 1)
    shares = 1 - (ends.gather(-1, entries) - places) / weights.gather(-1, entries)
    return entries, shares.clamp_(0, math.nextafter(1, 0))
