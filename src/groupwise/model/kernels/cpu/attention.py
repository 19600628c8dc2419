"""Attention on the CPU kernels: on a prefix tree with its gradient, and on the paged KV cache.

Unlike masked blocks, they compute hardly any pair of tokens that do not see each other, and copy no keys.
"""

from collections.abc import Callable
from ctypes import Structure, c_double, c_long, c_void_p
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from groupwise.model.attention.interface import Layer
from groupwise.model.kernels.cpu.library import address, call
from groupwise.model.prefix_tree import PrefixTree

MOST_HEADS_A_KEY_HEAD, DIM_MULTIPLE = 24, 8  # by the smallest tile, and the tallest


class AttentionShape(Structure):
    _fields_ = (*((name, c_long) for name in ("heads", "key_heads", "dim", "window")), ("scale", c_double))

    @classmethod
    def of(cls, heads: int, key_heads: int, dim: int, layer: Layer) -> "AttentionShape":
        return cls(heads, key_heads, dim, layer.window or 0, layer.scale)


class _Pages(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("tables", "sequences", "positions", "places")),
        *((name, c_long) for name in ("tokens", "table_width", "page_size")),
    )


class TreeAttention:
    """An attention function in which each node of a prefix tree attends to itself and its ancestors."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree.ends, tree.positions, len(tree)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        shape = AttentionShape.of(len(query), len(key), query.shape[2], layer)
        return _OnTheTree.apply(*map(_by_token, (query, key, value)), (shape, *self._tree))


class PagedAttention:
    """A step's attention function on the paged KV cache.

    `next_cache` takes a layer's key heads, dim and window, and returns its keys and values (places, key heads, dim).
    """

    def __init__(
        self,
        tables: Tensor,
        sequences: Tensor,
        positions: Tensor,
        places: Tensor,
        page_size: int,
        next_cache: Callable[[int, int, int | None], tuple[Tensor, Tensor]],
    ) -> None:
        self._held, self._places, self.next_cache = (tables, sequences, positions, places), places, next_cache
        self.pages = _Pages(*map(address, self._held), len(places), tables.shape[1], page_size)
        self._room = torch.empty(0, dtype=torch.float32)

    def room(self, size: int) -> Tensor:
        """Returns memory for a layer's intermediate results, which the step's layers use in turn."""
        if self._room.numel() < size:
            self._room = self._room.new_empty(size)
        return self._room

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        keys, values = self.next_cache(len(key), key.shape[2], layer.window)
        keys[self._places], values[self._places] = key.transpose(0, 1), value.transpose(0, 1)
        shape, query = AttentionShape.of(len(query), len(key), key.shape[2], layer), _by_token(query)
        call("paged_attention", shape, self.pages, query, keys, values, out := torch.empty_like(query))
        return out


def _by_token(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1).contiguous()


class _OnTheTree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: tuple) -> Tensor:
        tensors = query, key, value, torch.empty_like(query), query.new_empty(query.shape[:2])
        call("tree_attention", *layout, *tensors)
        ctx.save_for_backward(*tensors)
        ctx.layout = layout
        return tensors[3]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = ctx.saved_tensors
        copies = torch.get_num_threads() // gcd(torch.get_num_threads(), key.shape[1])  # to give all threads equal work
        query_grad, others = torch.empty_like(query), key.new_zeros(2, copies, *key.shape)
        call("tree_attention_backward", *ctx.layout, *saved, grad.contiguous(), query_grad, *others, copies)
        return query_grad, *others.sum(1), None
