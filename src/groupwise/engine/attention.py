"""Attention for a decode step. It is only tensor operations, so torch.compile or a CUDA graph can capture it whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from groupwise.model.attention.interface import Layer, partial_attention


class LayerCache(NamedTuple):
    """One layer's KV cache: each prompt's keys and values once, and those of later tokens in a slot for each branch."""

    prompt_keys: Tensor  # (prompts, key heads, longest prompt, dim)
    prompt_values: Tensor
    keys: Tensor  # (slots, key heads, new tokens, dim)
    values: Tensor


class Grid(NamedTuple):
    """A step's tokens arranged in rows that read the same keys, so that each row takes one matmul.

    Padding cells repeat token 0.
    """

    tokens: Tensor  # (rows, cells)
    cells: Tensor  # each token's place in the flattened grid


class Layout(NamedTuple):
    """The places of a decode step's tokens in the KV cache, and their grouping for attention.

    Token i is the newest of slot i. If slots take several tokens at once, their earlier ones follow.
    """

    slots: Tensor  # (tokens,)
    columns: Tensor  # (tokens,): where in its slot each goes
    by_prompt: Grid
    earlier_by_slot: Grid | None = None


class Masks(NamedTuple):
    """A decode step's additive attention masks, over the prompts' keys and over the slots' own."""

    prompt: Tensor  # (prompts, 1, 1 or queries, longest prompt)
    own: Tensor  # (slots, 1, 1, columns read)
    earlier: Tensor | None = None  # (grid rows, 1, queries, columns read)


def attend_in_step(
    cache: LayerCache, layout: Layout, masks: Masks, query: Tensor, key: Tensor, value: Tensor, layer: Layer
) -> Tensor:
    """Writes a step's keys and values to the KV cache, and returns its attention output.

    New tokens attend to their prompt, with the whole group in one matmul, and to their own slot. The two parts are
    merged by their log-sum-exps.
    """
    cache.keys[layout.slots, :, layout.columns] = key.transpose(0, 1)
    cache.values[layout.slots, :, layout.columns] = value.transpose(0, 1)
    query = query.transpose(0, 1).unflatten(1, (len(key), -1))  # (tokens, key heads, queries a key head, dim)

    slots, _, _, read = masks.own.shape
    keys, values = cache.keys[:slots, :, :read], cache.values[:slots, :, :read]
    by_slot = _by_sums if query.is_cpu and torch.compiler.is_compiling() else _partial
    own, own_mass = by_slot(query[:slots], keys, values, masks.own, layer)
    if layout.earlier_by_slot is not None and masks.earlier is not None:
        taking = layout.slots[layout.earlier_by_slot.tokens[:, 0]]
        more, more_mass = _in_grid(layout.earlier_by_slot, query, keys[taking], values[taking], masks.earlier, layer)
        own, own_mass = torch.cat([own, more]), torch.cat([own_mass, more_mass])
    shared, shared_mass = _in_grid(layout.by_prompt, query, cache.prompt_keys, cache.prompt_values, masks.prompt, layer)

    share = torch.sigmoid(own_mass - shared_mass)
    output = torch.lerp(shared.to(share.dtype), own.to(share.dtype), share).flatten(1, 2)
    if layer.sinks is not None:
        output *= torch.sigmoid(torch.logaddexp(own_mass, shared_mass).flatten(1, 2) - layer.sinks[:, None])
    return output.to(value.dtype)


def _in_grid(grid: Grid, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> list[Tensor]:
    """Computes partial attention for each row of the grid, and returns its output and log-sum-exp in token order."""
    return [
        part.unflatten(2, (-1, query.shape[2])).transpose(1, 2).flatten(0, 1).index_select(0, grid.cells)
        for part in _partial(query[grid.tokens].transpose(1, 2).flatten(2, 3), key, value, mask, layer)
    ]


def _by_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """Computes partial attention by multiplying and summing. Compiled, that beats a CPU's matmul on so few rows."""
    return partial_attention(query, key, value, mask, layer, _summed)


def _summed(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _partial(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """Computes `partial_attention`, with the CPU's flash attention kernel where it applies."""
    if not query.is_cpu or layer.softcap is not None or key.shape[-1] != value.shape[-1]:
        return partial_attention(query, key, value, mask, layer)
    # The kernel behind scaled_dot_product_attention, which itself does not return the log-sum-exp.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, normaliser = kernel(query, key, value, attn_mask=mask, scale=layer.scale)
    return output, normaliser[..., None]
