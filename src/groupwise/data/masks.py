"""`masked_tokens`: the masking strategies as tensors, for a training loop of the user's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupwise.checks import one_of
from groupwise.data.chat import Chat
from groupwise.data.masking import STRATEGIES, marked_history, marked_tokens
from groupwise.data.messages import is_chat, tidied
from groupwise.errors import GroupwiseError


class MaskedTokens(NamedTuple):
    """Each is (rows, longest row), over prompt and completion. `mask[b, t]` is about the token `input_ids[b, t]`."""

    input_ids: Tensor
    attention_mask: Tensor
    mask: Tensor


def masked_tokens(
    inputs: Any,
    strategy: str,
    *,
    tokenizer: Any = None,
    prompt_length: Any = None,
    attention_mask: Any = None,
    assistant_mask: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    split_special_tokens: bool = True,
) -> MaskedTokens:
    """The tokens that `strategy` trains on: 'sft', 'rlhf' or 'generic'.

    Args:
        inputs: rows of token ids, or chat histories. Ragged rows are padded on the right.
        tokenizer: renders histories, with `chat_template_kwargs` and the JSON schemas of `tools`.
        split_special_tokens: keeps a special token's text as text, except in the assistant's messages.
        prompt_length: one number, or one for each row: of attended tokens, or of a history's messages.
        attention_mask: for token ids that are already padded, on either side.
        assistant_mask: for token ids: 1 on the assistant's.
    """
    strategy, rows = one_of(STRATEGIES)("masking strategy", strategy), _listed(inputs)
    histories = isinstance(rows, list) and bool(rows) and all(map(is_chat, rows))
    if not histories and not (isinstance(rows, list) and rows and all(map(_is_tokens, rows))):
        raise GroupwiseError("inputs must be a batch: a list of chat histories, or rows of token ids.")
    lengths = _listed(prompt_length)
    lengths = _for_each("prompt_length", [lengths] * len(rows) if isinstance(lengths, int) else lengths, rows)
    sources = [f"Row {number}" for number in range(len(rows))]

    if histories:
        if tokenizer is None or attention_mask is not None or assistant_mask is not None:
            raise GroupwiseError("Chat histories need tokenizer=..., and take no attention_mask or assistant_mask.")
        chat = Chat(tokenizer, chat_template_kwargs, tools, split_special_tokens)
        marked = [marked_history(chat, s, tidied(s, row), n) for s, row, n in zip(sources, rows, lengths, strict=True)]
        rows = [each.token_ids for each in marked]
        attended = [list(range(len(row))) for row in rows]
    else:
        if chat_template_kwargs or tools:
            raise GroupwiseError("chat_template_kwargs and tools have no effect on token ids. Remove them.")
        attention, flags = (
            _masks("attention_mask", attention_mask, rows),
            _masks("assistant_mask", assistant_mask, rows),
        )
        attended = [
            [t for t in range(len(row)) if on is None or on[t]] for row, on in zip(rows, attention, strict=True)
        ]
        marked = [
            marked_tokens(source, [row[t] for t in kept], length, None if on is None else [on[t] for t in kept])
            for source, row, kept, length, on in zip(sources, rows, attended, lengths, flags, strict=True)
        ]

    input_ids = torch.full((len(rows), max(map(len, rows))), getattr(tokenizer, "pad_token_id", None) or 0)
    attends, mask = torch.zeros((2, *input_ids.shape), dtype=torch.bool)
    for number, (row, kept, each) in enumerate(zip(rows, attended, marked, strict=True)):
        input_ids[number, : len(row)] = torch.tensor(row, dtype=torch.long)
        attends[number, kept] = True
        mask[number, [kept[place] for place in each.places(strategy)]] = True
    device = inputs.device if isinstance(inputs, Tensor) else input_ids.device
    return MaskedTokens(input_ids.to(device), attends.to(device), mask.to(device))


def _listed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_listed(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _is_tokens(row: Any) -> bool:
    return isinstance(row, list) and all(type(token) is int for token in row)


def _for_each(name: str, values: Any, rows: list) -> list:
    if values is not None and (not isinstance(values, list) or len(values) != len(rows)):
        raise GroupwiseError(f"{name} needs an entry for each of the {len(rows)} rows.")
    return values or [None] * len(rows)


def _masks(name: str, values: Any, rows: list) -> list:
    masks = _for_each(name, _listed(values), rows)
    if values is not None and [len(mask) if isinstance(mask, list) else None for mask in masks] != list(map(len, rows)):
        raise GroupwiseError(f"{name} must have the shape of the token ids.")
    return masks
