"""Loss masks: which tokens of a conversation are trained on, under the `sft`, `rlhf` and `generic` strategies.

`TokenizedChat` holds a conversation's tokens and turns, and applies a strategy. It is built from a chat or from
bare token ids. `rollout_example` turns a rollout into a training example, and the public `masked_tokens` returns
padded tensors for a user's own loop.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from groupwise.checks import one_of
from groupwise.data.chat.messages import is_chat, normalized_messages
from groupwise.data.chat.template import Chat
from groupwise.data.chat.turns import assistant_spans
from groupwise.errors import GroupwiseError
from groupwise.types import FORCED, Example, Images, Message, Prompt, Rollout, Span

STRATEGIES = ("sft", "rlhf", "generic")


@dataclass(frozen=True, slots=True)
class TokenizedChat:
    """A conversation's tokens, with its prompt length and its assistant spans where they are known."""

    source: str
    token_ids: Sequence[int]
    prompt_length: int | None = None
    assistant: Sequence[Span] | None = None

    def places(self, strategy: str) -> list[int]:
        """Returns the token positions that `strategy` trains on. Position 0 is never one, since nothing predicts it."""
        if strategy == "generic":
            return list(range(1, len(self.token_ids)))
        if strategy == "sft":
            if self.prompt_length is None:
                raise GroupwiseError(
                    f"{self.source}: 'sft' trains on what follows the prompt, and bare tokens do not show where that "
                    "ends. Give the prompt's length (prompt_length), or pass the messages."
                )
            return list(range(max(self.prompt_length, 1), len(self.token_ids)))
        if self.assistant is None:
            raise GroupwiseError(
                f"{self.source}: 'rlhf' trains on the assistant's turns, and bare tokens do not show where those are. "
                "Give an assistant_mask, or pass the messages."
            )
        return [place for start, stop in self.assistant for place in range(max(start, 1), stop)]


def marked_history(chat: Chat, source: str, messages: Sequence[Message], boundary: int | None = None) -> TokenizedChat:
    """Tokenizes a chat. The prompt is its first `boundary` messages, or else all before the last assistant turn."""
    token_ids, spans = assistant_spans(chat, source, chat.shown(source, messages))
    if boundary is not None and boundary not in spans:
        raise GroupwiseError(
            f"{source}: the prompt ends after message {boundary}, so the next one must be the assistant's."
        )
    prompt_length = spans[max(spans) if boundary is None else boundary][0] if spans else len(token_ids)
    return TokenizedChat(source, token_ids, prompt_length, list(spans.values()))


def marked_tokens(
    source: str, token_ids: Sequence[int], prompt_length: int | None, flags: Sequence | None
) -> TokenizedChat:
    """Validates bare token ids against their prompt length and assistant mask (`flags`), and combines them."""
    if prompt_length is not None and not (type(prompt_length) is int and 0 <= prompt_length <= len(token_ids)):
        raise GroupwiseError(f"{source}: prompt_length is {prompt_length!r}, and there are {len(token_ids)} tokens.")
    if flags is not None and (len(flags) != len(token_ids) or any(flag not in (0, 1) for flag in flags)):
        raise GroupwiseError(f"{source}: assistant_mask needs a 0 or a 1 for each of the {len(token_ids)} tokens.")
    spans = None if flags is None else [(place, place + 1) for place, flag in enumerate(flags) if flag]
    return TokenizedChat(source, token_ids, prompt_length, spans)


def spans_in_prompt(chat: Chat, prompt: Prompt) -> list[Span]:
    """Returns the token spans of the assistant turns that are already in the prompt."""
    if all(message["role"] != "assistant" for message in prompt.messages):
        return []
    if prompt.pictures:
        raise GroupwiseError(
            f"{prompt.source}: 'rlhf' cannot find the assistant's turns in a prompt with pictures. Remove "
            "masking_strategy, to train on what the policy writes."
        )
    for each in (chat, replace(chat, split_special_tokens=False)):  # a saved rollout may have been sampled either way
        token_ids, spans = assistant_spans(
            each.with_tools(prompt.tools), prompt.source, prompt.messages, prompting=True
        )
        end = max((stop for _, stop in spans.values()), default=0)
        if tuple(token_ids[:end]) == prompt.token_ids[:end]:
            return list(spans.values())
    raise GroupwiseError(
        f"{prompt.source}: 'rlhf' cannot find the prompt's assistant turns, since its messages now make other "
        "tokens. Use the tools and chat_template_kwargs that it was sampled with, or no masking_strategy."
    )


def rollout_example(
    prompt_ids: Sequence[int],
    rollout: Rollout,
    strategy: str | None,
    in_prompt: Sequence[Span] = (),
    images: Images | None = None,
) -> Example:
    """Builds the training example of a rollout.

    Without a strategy, it trains on exactly the tokens that the policy wrote. Image placeholders are never trained on.
    """
    if strategy and len(rollout.branches) > 1:
        raise GroupwiseError("masking_strategy would train some tokens of an episode's branches twice. Remove it.")
    offset, token_ids = len(prompt_ids), (*prompt_ids, *rollout.token_ids)
    written = [(offset + start, offset + stop) for start, stop in rollout.written]
    marked = TokenizedChat("", token_ids, written[0][0], [*in_prompt, *written] if strategy else written)
    places, ends = marked.places(strategy or "rlhf"), [stop for _, stop in written[:-1]]
    if images is not None:
        places = sorted(set(places) - set(images.places))
    supports = {offset + place: support for place, support in rollout.support_by_place.items()}
    # A row needs a token, and one that was forced from its start is cut off and has no choice to learn from.
    places = [place for place in places if supports.get(place) != FORCED] or places
    routes = dict(zip((place for span in written for place in range(*span)), rollout.routes, strict=False))
    return Example(
        token_ids,
        offset,
        tuple(places),
        tuple(rollout.logps[place - offset] if place >= offset else nan for place in places),
        tuple(bisect_right(ends, place) for place in places),
        tuple(turn.reward for turn in rollout.turns),
        rollout.truncated,
        images,
        tuple(routes.get(place, b"") for place in places) if routes else (),
        tuple(supports.get(place, b"") for place in places) if supports else (),
        tuple(offset + branch.start for branch in rollout.branches[1:]),
    )


class MaskedTokens(NamedTuple):
    """A padded batch and its loss mask, each (rows, longest row) over prompt and completion.

    `mask[b, t]` says whether the token `input_ids[b, t]` is trained on. It is not shifted.
    """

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
    """Returns a batch's token ids with the loss mask of a masking strategy.

    Args:
        inputs: rows of token ids, or chat histories. Ragged rows are padded on the right.
        strategy: 'sft' trains on all that follows the prompt, 'rlhf' on every assistant turn, and 'generic' on every
            attended token. A row's first token is never trained on.
        tokenizer: renders histories, with `chat_template_kwargs` and the JSON schemas of `tools`.
        prompt_length: one number, or one for each row. It counts attended tokens, or a history's messages. With 'sft',
            token ids need it, and a history's default is all before its last assistant turn.
        attention_mask: for token ids that are already padded, on either side.
        assistant_mask: for token ids, 1 on the assistant's tokens. 'rlhf' needs it.
        split_special_tokens: keeps a special token's text as text, except in the assistant's messages.

    Returns:
        A named tuple of `input_ids`, `attention_mask` and `mask`, each (rows, longest row). `mask[b, t]` says whether
        the token `input_ids[b, t]` is trained on.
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
        marked = [
            marked_history(chat, s, normalized_messages(s, row), n)
            for s, row, n in zip(sources, rows, lengths, strict=True)
        ]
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
