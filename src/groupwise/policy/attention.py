"""Our attention function: how it gets into a stock transformers model, and its form on a prefix tree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from groupwise.policy.tree import PrefixTree

_NAME = "groupwise"
_UNDERSTOOD = {"position_ids", "cache_position", "sliding_window", "softcap", "s_aux", "dropout", "scaling"}


class UnsupportedModel(Exception):
    """The model does something that the tree path would get wrong. The message says what."""


@dataclass(frozen=True, slots=True)
class Layer:
    """What one attention layer asks for."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # (heads,): a logit that takes weight but has no value


# Queries (heads, tokens, dim), keys and values (key heads, tokens, dim) -> (tokens, heads, dim)
Attend = Callable[[Tensor, Tensor, Tensor, Layer], Tensor]


def run_backbone(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden states (tokens, width) of one packed row, with `attend` in place of the model's attention."""
    with our_attention(model):
        output = model.base_model(
            input_ids=token_ids[None].to(model.device),
            position_ids=positions[None].to(model.device),
            use_cache=False,
            groupwise_attend=attend,
        )
    return output.last_hidden_state[0]


@contextmanager
def our_attention(model: PreTrainedModel) -> Iterator[None]:
    """Outside this block the model is as the user gave it, so its own forward pass and `generate` still work."""
    AttentionInterface.register(_NAME, _attention)
    config = model.config.get_text_config()
    original, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = original


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, None]:
    # A short probe would not notice a window or a mask that only binds on long rows, so those are refused by name.
    if "groupwise_attend" not in given:
        raise UnsupportedModel("its layers do not pass keyword arguments on to attention")
    unknown = [name for name in given.keys() - _UNDERSTOOD if isinstance(given[name], Tensor | float)]
    if unknown or attention_mask is not None or given.get("is_causal") is False:
        raise UnsupportedModel(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    if "sliding_window" not in given and _declares_window(getattr(module, "config", None)):
        raise UnsupportedModel("its sliding window is applied only through the attention mask")
    scale = given.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(scale, given.get("sliding_window") or None, given.get("softcap"), given.get("s_aux"))
    return given["groupwise_attend"](query[0], key[0], value[0], layer)[None], None


def _declares_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    return "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))


class TreeAttention:
    """Each node attends to its own path. Autograd then sums a group's gradients into the shared prompt."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._blocks = tree, tree.blocks()
        self._keys = torch.cat([block.keys for block in self._blocks]).to(device)
        self._key_counts = [len(block.keys) for block in self._blocks]
        self._query_counts = [block.queries.stop - block.queries.start for block in self._blocks]
        self._biases: dict[int | None, list[Tensor]] = {}  # by window, shared by the layers

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        if layer.window not in self._biases:
            self._biases[layer.window] = [
                bias(self._tree.visible(block, layer.window), query) for block in self._blocks
            ]
        # One gather and one split: slicing block by block would allocate a whole row's gradient for each.
        queries = query.transpose(0, 1).split(self._query_counts)
        keys, values = (x.transpose(0, 1).index_select(0, self._keys).split(self._key_counts) for x in (key, value))
        outputs = [
            _attend(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), block_bias, layer).transpose(0, 1)
            for q, k, v, block_bias in zip(queries, keys, values, self._biases[layer.window], strict=True)
        ]
        return torch.cat(outputs)


def bias(visible: Tensor, like: Tensor) -> Tensor:
    """An additive mask. It is finite, so that a query with nothing in view gives no NaN."""
    return like.new_zeros(visible.shape).masked_fill_(~visible.to(like.device), torch.finfo(like.dtype).min)


def partial_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, layer: Layer
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its normaliser, by which such parts are merged."""
    scores = (query * layer.scale) @ key.mT
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    if mask is not None:
        scores = scores + mask
    peak = scores.detach().amax(-1, keepdim=True)
    weights = (scores - peak).exp_()
    total = weights.sum(-1, keepdim=True)
    return weights @ value / total, peak + total.log()


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    if layer.softcap is None and layer.sinks is None:
        return scaled_dot_product_attention(
            query[None], key[None], value[None], mask, scale=layer.scale, enable_gqa=True
        )[0]
    output, normaliser = partial_attention(
        query.unflatten(0, (len(key), -1)), key[:, None], value[:, None], mask, layer
    )
    output, normaliser = output.flatten(0, 1), normaliser.flatten(0, 1)
    return output if layer.sinks is None else output * torch.sigmoid(normaliser - layer.sinks[:, None, None])
