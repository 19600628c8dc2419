"""The machine's limit: a step's products with the weights, alone and back to back, each by the fastest routine.

Attention's products and any recomputation are left out, so the limit is a little lower than could be reached.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from groupwise.policy.head import Head

_HEAD_ROWS = 512  # the head's logits are made in pieces here too


class Passes:
    """Records, for each step, the rows of every pass through the layers or the head, and whether it has a backward."""

    def __init__(self) -> None:
        self._steps: list[list[tuple[str, int, bool]]] = [[]]

    def end_step(self) -> None:
        self._steps.append([])

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        def note(part: str, rows: int) -> None:
            self._steps[-1].append((part, rows, torch.is_grad_enabled()))

        def score(head: Head, hidden: Tensor, nodes: Tensor, *rest: Any) -> Any:
            for piece in nodes.unique().split(_HEAD_ROWS):
                note("head", len(piece))
            return own_score(head, hidden, nodes, *rest)

        def logits(head: Head, hidden: Tensor) -> Tensor:
            note("head", len(hidden))
            return own_logits(head, hidden)

        own_score, own_logits = Head.score, Head.logits
        embedding = model.get_input_embeddings()
        with (
            embedding.register_forward_pre_hook(lambda _, inputs: note("layers", inputs[0].numel())),
            patch.multiple(Head, score=score, logits=logits),
        ):
            yield

    @torch.no_grad()
    def limit_seconds(self, model: Any) -> list[float]:
        layers = [module.weight for module in model.base_model.modules() if isinstance(module, nn.Linear)]
        weights = {"layers": layers, "head": [model.get_output_embeddings().weight]}
        packed = {part: [torch.ops.mkldnn._reorder_linear_weight(w, 32) for w in ws] for part, ws in weights.items()}

        @cache
        def seconds(part: str, rows: int, backward: bool) -> float:
            # With many rows the time is not spent fetching weights, so a fifth of the layers stand for all.
            count = len(weights[part]) // 5 if part == "layers" and rows > 256 else len(weights[part])
            plain, ready = weights[part][:count], packed[part][:count]
            x = {width: torch.randn(rows, width) for width in {side for w in plain for side in w.shape}}
            total = _fastest(
                lambda: [x[w.shape[1]] @ w.T for w in plain], lambda: [_onednn(x[w.shape[1]], w) for w in ready]
            )
            if backward:
                total += _fastest(
                    lambda: [x[len(w)] @ w for w in plain], lambda: [_onednn(x[len(w)], w.T) for w in plain]
                )
                total += _fastest(
                    lambda: [x[len(w)].T @ x[w.shape[1]] for w in plain],
                    lambda: [_onednn(x[len(w)].T, x[w.shape[1]].T) for w in plain],
                )
            return total * len(weights[part]) / count

        return [sum(seconds(*each) for each in step) for step in self._steps[:-1]]


def _onednn(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def _fastest(*routines: Callable[[], object]) -> float:
    def timed(routine: Callable[[], object]) -> float:
        began = perf_counter()
        routine()
        return perf_counter() - began

    best = min(routines, key=timed)
    return min(timed(best), timed(best))
