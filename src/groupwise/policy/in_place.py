"""Vocabulary-sized gradients, added straight to `grad`. On a CPU, a new one for each micro-batch breaks up the heap."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def grad_to_add_to(weight: Tensor) -> Tensor | None:
    """None unless the weight has a gradient already, and no hook that expects to see each new part of it."""
    return weight.grad if weight.is_cpu and weight.is_leaf and not weight._backward_hooks else None


@contextmanager
def only_used_rows(embedding: nn.Module) -> Iterator[None]:
    """Within this block the embedding's gradient is sparse, if there is a dense one to add it to."""
    if not isinstance(embedding, nn.Embedding) or grad_to_add_to(embedding.weight) is None:
        yield
        return
    before, embedding.sparse = embedding.sparse, True
    try:
        yield
    finally:
        embedding.sparse = before
