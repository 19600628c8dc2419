"""The attention of a decoding step: tensors in and out, so that a compiler or a CUDA graph can take it whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from groupwise.policy.attention import Layer, partial_attention


class LayerCache(NamedTuple):
    prompt_keys: Tensor  # (prompts, key heads, longest prompt, dim)
    prompt_values: Tensor
    keys: Tensor  # (slots, key heads, new tokens, dim)
    values: Tensor


class Layout(NamedTuple):
    """The grid has a row for each prompt and a cell for each of its members. Spare cells repeat slot 0."""

    column: Tensor  # (1,): where in its slot the new token goes
    grid: Tensor  # (prompts, members): each cell's slot
    cells: Tensor  # (slots,): each slot's place in the flattened grid


class Masks(NamedTuple):
    prompt: Tensor  # (prompts, 1, 1, longest prompt)
    own: Tensor  # (1, 1, 1, columns read)


def attend_in_step(
    cache: LayerCache, layout: Layout, masks: Masks, query: Tensor, key: Tensor, value: Tensor, layer: Layer
) -> Tensor:
    """One new token a slot attends to its prompt, with the whole group in one product, and to its own tokens."""
    key_heads, slots, _ = key.shape
    rows = torch.arange(slots, device=key.device)
    cache.keys[rows, :, layout.column] = key.transpose(0, 1)
    cache.values[rows, :, layout.column] = value.transpose(0, 1)
    query = query.transpose(0, 1).unflatten(1, (key_heads, -1))  # (slots, key heads, queries a key head, dim)

    read = masks.own.shape[-1]
    by_slot = _by_sums if query.is_cpu and torch.compiler.is_compiling() else _partial
    own, own_mass = by_slot(query, cache.keys[:slots, :, :read], cache.values[:slots, :, :read], masks.own, layer)

    grouped = query[layout.grid].transpose(1, 2).flatten(2, 3)
    shared, shared_mass = (
        part.unflatten(2, (-1, query.shape[2])).transpose(1, 2).flatten(0, 1).index_select(0, layout.cells)
        for part in _partial(grouped, cache.prompt_keys, cache.prompt_values, masks.prompt, layer)
    )

    share = torch.sigmoid(own_mass - shared_mass)
    output = torch.lerp(shared.to(share.dtype), own.to(share.dtype), share).flatten(1, 2)
    if layer.sinks is not None:
        output *= torch.sigmoid(torch.logaddexp(own_mass, shared_mass).flatten(1, 2) - layer.sinks[:, None])
    return output.to(value.dtype)


def _by_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """Once compiled, these loops beat a CPU's matrix routine on products of so few rows."""
    return partial_attention(query, key, value, mask, layer, _summed)


def _summed(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _partial(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    if not query.is_cpu or layer.softcap is not None or key.shape[-1] != value.shape[-1]:
        return partial_attention(query, key, value, mask, layer)
    # The kernel behind scaled_dot_product_attention, which does not pass the normaliser on.
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    output, normaliser = kernel(query, key, value, attn_mask=mask, scale=layer.scale)
    return output, normaliser[..., None]
