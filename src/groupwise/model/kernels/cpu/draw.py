"""The draw of each row's next token on the CPU kernels, at a temperature and without filters."""

import torch
from torch import Tensor

from groupwise.model.kernels.cpu.library import address, call


def drawn(logits: Tensor, draws: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns a token for each row of `logits`, and its log-prob. `draws` are (rows,), uniform in [0, 1)."""
    logits, draws = logits.contiguous(), draws.double().view(len(logits)).contiguous()
    results = torch.empty_like(draws, dtype=torch.long), logits.new_empty(len(logits))
    call("draw_tokens", logits, address(draws, torch.float64), float(temperature), *logits.shape, *results)
    return results
