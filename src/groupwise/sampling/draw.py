"""From logits to the next token of each draft."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from groupwise.errors import GroupwiseError
from groupwise.sampling.draft import Draft
from groupwise.sampling.settings import SamplingSettings


def extend(branches: Sequence[Sequence[Draft]], logits: Tensor, settings: SamplingSettings) -> None:
    """Add a token to every draft. Row i of `logits` serves all of `branches[i]`, which have the same tokens so far."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    temperature = settings.temperature or 1.0
    logps = (logits / temperature).log_softmax(-1)
    shaped = logps
    if settings.repetition_penalty != 1:
        shaped = (_penalised(logits, branches, settings.repetition_penalty) / temperature).log_softmax(-1)

    widest = max(map(len, branches))
    if settings.temperature == 0:
        tokens = shaped.argmax(-1, keepdim=True).expand(-1, widest)
    else:
        draws = [[draft.random.random() for draft in branch] + [0.0] * (widest - len(branch)) for branch in branches]
        tokens = _invert(filtered(shaped.exp(), settings), draws)

    for branch, chosen, scores in zip(branches, tokens.tolist(), logps.gather(1, tokens).tolist(), strict=True):
        for draft, token, logp in zip(branch, chosen, scores, strict=False):
            if math.isnan(logp):
                raise GroupwiseError("The model's logits are not finite. If training caused it, lower learning_rate.")
            draft.append(token, logp)


def filtered(probs: Tensor, settings: SamplingSettings) -> Tensor:
    """Top-k, then top-p, then min-p, as in transformers. The result is not normalised again."""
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


def _penalised(logits: Tensor, branches: Sequence[Sequence[Draft]], penalty: float) -> Tensor:
    """Keskar et al. 2019, over the tokens of the prompt and the completion."""
    seen = torch.zeros(logits.shape, dtype=torch.bool)
    for row, (draft, *_) in zip(seen, branches, strict=True):
        row[[*draft.prompt.token_ids, *draft.token_ids]] = True
    return torch.where(seen.to(logits.device), torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _invert(weights: Tensor, draws: list[list[float]]) -> Tensor:
    """The token at each uniform draw's place in its row's cumulative weights. One of weight 0 has no place."""
    if weights.device.type == "mps":  # it has no float64, and float32 sums would lose the rarest tokens
        return _invert(weights.cpu(), draws).to(weights.device)
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    places = cumulative.new_tensor(draws) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, places, right=True).clamp_(max=weights.shape[-1] - 1)
