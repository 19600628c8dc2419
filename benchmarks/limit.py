"""The machine's limit: a step's matrix products alone and back to back, each by the fastest of the routines tried.

Nothing that is computed twice counts, and attention counts only the pairs of tokens that see each other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from groupwise.engine.model_runner import ModelRunner
from groupwise.engine.scheduler import Step
from groupwise.model.backbone import Backbone
from groupwise.model.head.lm_head import Head
from groupwise.model.kernels.cpu import library, products
from groupwise.model.kernels.fused_linear import sibling_linears
from groupwise.model.kernels.linear import onednn_linear, packed_copy, plain_linears
from groupwise.model.prefix_tree import PrefixTree

_HEAD_ROWS = 512  # the head's logits are made in pieces here too
_BLOCK = 128  # of queries in a tree
_MANY_ROWS = 256
_ours = products.product if library.is_supported() else onednn_linear


@dataclass(frozen=True)
class _Attention:
    batch: int
    queries: int
    keys: int
    times: float  # 1 for a forward pass, 3 with a backward pass


class Passes:
    """Records, for each step, the shapes of the products with weights and of those in attention."""

    def __init__(self) -> None:
        self._steps: list[tuple[list[tuple[str, int, bool]], list[_Attention]]] = []
        self.end_step()

    def end_step(self) -> None:
        self._products, self._attention = step = [], []
        self._steps.append(step)

    @contextmanager
    def watching(self) -> Iterator[None]:
        def before(owner: type, name: str, note: Callable[..., None]) -> Any:
            own = getattr(owner, name)
            return patch.object(owner, name, lambda *given, **named: note(*given) or own(*given, **named))

        with (
            before(Head, "logprobs", self._note_scores),
            before(Head, "logits", lambda _, hidden: self._products.append(("head", len(hidden), False))),
            before(Backbone, "on_tree", self._note_tree),
            before(ModelRunner, "run", self._note_step),
        ):
            yield

    def _note_scores(self, _head: Head, _hidden: Tensor, nodes: Tensor, *_: Any) -> None:
        self._products += [("head", len(rows), torch.is_grad_enabled()) for rows in nodes.unique().split(_HEAD_ROWS)]

    def _note_tree(self, _backbone: Backbone, tree: PrefixTree, *_: Any) -> None:
        self._products.append(("layers", len(tree), torch.is_grad_enabled()))
        times = len(tree) / _BLOCK * (3 if torch.is_grad_enabled() else 1)
        self._attention.append(_Attention(1, _BLOCK, int(tree.positions.float().mean()) + 1, times))

    def _note_step(self, runner: ModelRunner, step: Step, *_: Any) -> None:
        self._products.append(("layers", int(step.counts.sum()), False))
        is_decoding = step.counts == 1
        for start, count in zip(step.starts[~is_decoding].tolist(), step.counts[~is_decoding].tolist(), strict=True):
            self._attention.append(_Attention(1, _BLOCK, start + count // 2, count / _BLOCK))
        if rows := int(is_decoding.sum()):
            slots, scheduler = step.slots[is_decoding], runner._scheduler
            lengths = scheduler.prompt_lengths[slots]
            prompts = len(
                {scheduler.tokens[slot, :length].tobytes() for slot, length in zip(slots, lengths, strict=True)}
            )
            self._attention.append(_Attention(prompts, rows // prompts, int(lengths.mean()), 1))
            own_tokens = int((step.starts[is_decoding] - lengths).mean()) + 1
            self._attention.append(_Attention(rows, 1, max(own_tokens // 8 * 8, 2), 1))

    @torch.no_grad()
    def limit_seconds(self, model: Any) -> tuple[list[float], list[float]]:
        """For each step: the products with weights, and those in attention. Leaves out the first step."""
        weights, attention = cache(_WeightProducts(model).seconds), cache(partial(_attention_seconds, model))
        steps = self._steps[1:-1]
        return (
            [0.0, *(sum(weights(*each) for each in products) for products, _ in steps)],
            [0.0, *(sum(each.times * attention(each.batch, each.queries, each.keys) for each in a) for _, a in steps)],
        )


class _WeightProducts:
    def __init__(self, model: Any) -> None:
        def joined(layer: nn.Module) -> list[Tensor]:
            groups = list(sibling_linears(layer, plain_linears(layer)))
            singles = [[each] for each in plain_linears(layer) if not any(each in group for group in groups)]
            return [torch.cat([each.weight for each in group]) for group in groups + singles]

        layers = [weight for layer in model.base_model.layers for weight in joined(layer)]
        self._weights = {"layers": layers, "head": [model.get_output_embeddings().weight]}
        self._packed = {part: [packed_copy(w, None) for w in weights] for part, weights in self._weights.items()}

    def seconds(self, part: str, rows: int, backward: bool) -> float:
        # With many rows the time is not spent fetching weights, so a fifth of the layers stand for all.
        every = self._weights[part]
        count = len(every) // 5 if part == "layers" and rows > _MANY_ROWS else len(every)
        plain, packed = every[:count], self._packed[part][:count]
        x = {width: torch.randn(rows, width) for width in {side for w in plain for side in w.shape}}
        total = _fastest(
            lambda: [x[w.shape[1]] @ w.T for w in plain],
            lambda: [product(x[w.shape[1]]) for w, product in zip(plain, packed, strict=True)],
            lambda: [_ours(x[w.shape[1]], w) for w in plain],
        )
        if backward:
            turned = {width: each.T.contiguous() for width, each in x.items()}
            total += _fastest(
                lambda: [x[len(w)] @ w for w in plain],
                lambda: [onednn_linear(x[len(w)], w.T) for w in plain],
                lambda: [_ours(x[len(w)], w.T) for w in plain],
            )
            total += _fastest(
                lambda: [x[len(w)].T @ x[w.shape[1]] for w in plain],
                lambda: [onednn_linear(turned[len(w)], x[w.shape[1]].T) for w in plain],
                lambda: [_ours(x[len(w)].T, x[w.shape[1]].T) for w in plain],
            )
        return total * len(every) / count


def _attention_seconds(model: Any, batch: int, queries: int, keys: int) -> float:
    """Scores and weighted values of every layer, each of which has keys and values of its own."""
    config = model.config
    heads, sharing = batch * config.num_key_value_heads, config.num_attention_heads // config.num_key_value_heads
    query, weights = (torch.ones(heads, queries * sharing, width) for width in (config.head_dim, keys))
    cached = torch.ones(config.num_hidden_layers, 2, heads, keys, config.head_dim)
    layers = [(key.mT, value) for key, value in cached]
    routines = [
        _by_torch,
        *([_by_loops] if queries == 1 else (partial(_by_head, each) for each in (onednn_linear, _ours))),
    ]
    if queries == 1:
        for sizes, tensor in (((0,), query), ((0, 2), weights), ((0, 2), layers[0][0]), ((0, 1), layers[0][1])):
            torch._dynamo.maybe_mark_dynamic(tensor, sizes)

    def every_layer(routine: Callable[..., object]) -> None:
        for key, value in layers:
            routine(query, key, weights, value)

    return _fastest(*(partial(every_layer, routine) for routine in routines))


def _by_torch(query: Tensor, key: Tensor, weights: Tensor, value: Tensor) -> object:
    return query.bmm(key), weights.bmm(value)


def _by_head(linear: Callable[..., Tensor], query: Tensor, key: Tensor, weights: Tensor, value: Tensor) -> object:
    return [linear(a, b.T) for pair in ((query, key), (weights, value)) for a, b in zip(*pair, strict=True)]


@torch.compile
def _by_loops(query: Tensor, key: Tensor, weights: Tensor, value: Tensor) -> object:
    return (query[..., None] * key[:, None]).sum(2), (weights[..., None] * value[:, None]).sum(2)


def _fastest(*routines: Callable[[], object]) -> float:
    def timed(routine: Callable[[], object]) -> float:
        began = perf_counter()
        routine()
        return perf_counter() - began

    best = min(routines, key=lambda routine: min(timed(routine), timed(routine)))
    return min(timed(best), timed(best))
