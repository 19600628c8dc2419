"""Draws each request's next token from logits, with temperature, repetition penalty, top-k, top-p and min-p."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError

_BLOCK = 256


def sample_next_tokens(
    branches: Sequence[Sequence[Request]], logits: Tensor, settings: SamplingParams, routes: Sequence[bytes] = ()
) -> None:
    """Samples one token for every request, and appends it with its log-prob.

    Row i of `logits` serves all the requests in `branches[i]`, whose tokens so far are the same. The log-prob is taken
    after temperature, and before the penalty and the filters.
    """
    if logits.is_mps:  # MPS has no float64
        logits = logits.cpu()
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    temperature = settings.temperature or 1.0
    logps = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    shaped = logps
    if settings.repetition_penalty != 1:
        shaped = (_penalised(logits, branches, settings.repetition_penalty) / temperature).log_softmax(-1)
    if banned := branches[0][0].banned:  # like a filter, this leaves the log-probs of the other tokens alone
        shaped.index_fill_(1, _on_device(banned, shaped.device), -math.inf)

    widest = max(map(len, branches))
    if settings.temperature == 0:
        tokens = shaped.argmax(-1, keepdim=True).expand(-1, widest)
    else:
        draws = [
            [request.random.random() for request in branch] + [0.0] * (widest - len(branch)) for branch in branches
        ]
        uniform = torch.tensor(draws, dtype=torch.float64).to(logits.device, non_blocking=True)
        tokens = _invert(filtered(shaped.softmax(-1) if banned else shaped.exp(), settings), uniform)

    # The one place where a decode step waits for the device.
    drawn = torch.stack([tokens.double(), logps.gather(1, tokens).double()], 1).tolist()
    for branch, (chosen, scores), route in zip(branches, drawn, routes or [b""] * len(branches), strict=True):
        for request, token, logp in zip(branch, chosen, scores, strict=False):
            if math.isnan(logp):
                raise GroupwiseError("The model's logits are not finite. If training caused it, lower learning_rate.")
            request.append(int(token), logp, route)


def filtered(probs: Tensor, settings: SamplingParams) -> Tensor:
    """Applies top-k, then top-p, then min-p, as transformers does. The result is not renormalised."""
    if 0 < settings.top_k < probs.shape[-1]:
        top = probs.topk(settings.top_k)
        probs = torch.zeros_like(probs).scatter_(-1, top.indices, top.values)
    if settings.top_p < 1:
        ordered = probs.sort(descending=True, stable=True)
        mass = ordered.values.cumsum(-1)
        needed = mass - ordered.values < settings.top_p * mass[:, -1:]
        probs = torch.zeros_like(probs).scatter_(-1, ordered.indices, ordered.values * needed)
    if settings.min_p > 0:
        probs = torch.where(probs < settings.min_p * probs.amax(-1, keepdim=True), 0, probs)
    return probs


@lru_cache(maxsize=4)
def _on_device(token_ids: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(token_ids, device=device)


def _penalised(logits: Tensor, branches: Sequence[Sequence[Request]], penalty: float) -> Tensor:
    """Applies the repetition penalty (Keskar et al. 2019) to the tokens of the prompt and the completion."""
    seen = torch.zeros(logits.shape, dtype=torch.bool)
    for row, (request, *_) in zip(seen, branches, strict=True):
        row[[*request.prompt.token_ids, *request.token_ids]] = True
    seen = seen.to(logits.device, non_blocking=True)
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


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
