"""The logits before a pass's scored tokens, and all that is computed from them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from groupwise.model.head.divergence import Comparison, TiledDivergence, divergence
from groupwise.model.head.lm_head import Head
from groupwise.model.head.supports import decoded, unpacked
from groupwise.model.kernels.fused_head import TileKernels
from groupwise.model.kernels.linear import Product
from groupwise.runtime.device import send


class Logits(ABC):
    """A row of logits, at the batch's temperature, for each scored token. Indices and targets are on the CPU."""

    @property
    @abstractmethod
    def vocabulary(self) -> int: ...

    @abstractmethod
    def logprobs(self, targets: Tensor, supports: Sequence[bytes] = ()) -> tuple[Tensor, Tensor]:
        """Returns each token's log-prob of its target, and its entropy, both normalised over its support."""

    @abstractmethod
    def logprobs_of_several(self, targets: Tensor) -> Tensor:
        """Returns the log-probs of `targets`, which are (tokens, k)."""

    @abstractmethod
    def divergences(self, teacher: "Logits", beta: float) -> Tensor:
        """Returns each token's divergence from the teacher, over the tokens that both heads have."""

    @abstractmethod
    def reader(self, tokens: Tensor) -> Callable[[slice], Tensor]:
        """Returns a function from a slice of the vocabulary to these tokens' logits there, without a gradient."""


@dataclass(frozen=True)
class HeadLogits(Logits):
    """Logits that exist only a tile at a time. `nodes` has each scored token's row of `hidden`."""

    head: Head
    weight: Tensor  # the head's, as they are within the pass
    bias: Tensor | None
    hidden: Tensor
    nodes: Tensor
    temperature: float
    product: Product
    fused: TileKernels | None

    @property
    def vocabulary(self) -> int:
        return len(self.weight)

    def logprobs(self, targets: Tensor, supports: Sequence[bytes] = ()) -> tuple[Tensor, Tensor]:
        arguments = self.hidden, self.nodes, targets, self.temperature, self.product
        return self.head.logprobs(*arguments, fused=self.fused, supports=supports)

    def logprobs_of_several(self, targets: Tensor) -> Tensor:
        each = replace(self, nodes=self.nodes.repeat_interleave(targets.shape[1]), fused=None)
        return each.logprobs(targets.flatten())[0].view(targets.shape)

    def divergences(self, teacher: Logits, beta: float) -> Tensor:
        used, rows = self.nodes.unique(return_inverse=True)
        first = torch.full_like(used, len(rows)).scatter_reduce(0, rows, torch.arange(len(rows)), "amin")
        other = Comparison(teacher.reader(first), min(self.vocabulary, teacher.vocabulary), beta)
        hidden = self.hidden.index_select(0, send(used, self.hidden.device))
        values = TiledDivergence.apply(hidden, self.weight, self.bias, self.head, self.temperature, self.product, other)
        return values.index_select(0, send(rows, hidden.device))

    def reader(self, tokens: Tensor) -> Callable[[slice], Tensor]:
        hidden = self.hidden.detach().index_select(0, send(self.nodes[tokens], self.hidden.device))
        return partial(_tile, replace(self, hidden=hidden))


def _tile(of: HeadLogits, tile: slice) -> Tensor:
    with torch.no_grad():
        raw = of.product(of.hidden, of.weight[tile], None if of.bias is None else of.bias[tile])
        return of.head.finish(raw, of.temperature)


@dataclass(frozen=True)
class DenseLogits(Logits):
    """Logits as a model's own forward pass gives them."""

    values: Tensor

    @property
    def vocabulary(self) -> int:
        return self.values.shape[1]

    def logprobs(self, targets: Tensor, supports: Sequence[bytes] = ()) -> tuple[Tensor, Tensor]:
        values, device = self.values, self.values.device
        if any(supports):
            allowed = unpacked(decoded(supports, self.vocabulary, device), slice(0, self.vocabulary))
            values = values.masked_fill(~allowed, -math.inf)
        logps = values.log_softmax(-1)
        entropies = -(logps.exp() * logps.masked_fill(logps.isneginf(), 0)).sum(-1)
        return logps.gather(1, send(targets, device)[:, None])[:, 0], entropies

    def logprobs_of_several(self, targets: Tensor) -> Tensor:
        return self.values.log_softmax(-1).gather(1, send(targets, self.values.device))

    def divergences(self, teacher: Logits, beta: float) -> Tensor:
        shared = slice(0, min(self.vocabulary, teacher.vocabulary))
        theirs = teacher.reader(torch.arange(len(self.values)))(shared).to(self.values.dtype)
        return divergence(self.values[:, shared].log_softmax(-1), theirs.log_softmax(-1), beta)

    def reader(self, tokens: Tensor) -> Callable[[slice], Tensor]:
        values, rows = self.values.detach(), send(tokens, self.values.device)
        return lambda tile: values[:, tile].index_select(0, rows)
