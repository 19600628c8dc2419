"""Locates the assistant's turns in a rendered chat, without needing `{% generation %}` tags in the template.

Many templates rewrite earlier text as a chat grows, so the length of a shorter chat gives no offset. Instead, the same
chat is rendered with a marker in place of the turn, and the text that both renderings share lies outside the turn.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from groupwise.data.chat.template import Chat
from groupwise.errors import GroupwiseError
from groupwise.types import Message, Span, shared_length

# Digits, so that no template quotes, escapes or trims them.
_MARK, _NEXT = "730194658207316", "961538027419852"
_MARKED_TURN: Message = {"role": "assistant", "content": _MARK}
_USER: Message = {"role": "user", "content": "Go."}

# Where a model stops to wait for a tool's result, if that is not at its usual end of turn.
OPENS_A_RESULT = ("<|tool_response>", "<|observation|>")  # Gemma 4, GLM
_ENDS_A_CALL = ("<|call|>", "<|eom_id|>")  # gpt-oss, Llama 3


class Tail(NamedTuple):
    """The rest of a rendered chat after the content of one assistant turn."""

    text: str
    closer: str  # the end-of-turn token with which `text` starts; empty if the template has none


def tail_of(
    chat: Chat, source: str, messages: Sequence[Message], turn: int, stop_ids: Collection[int], *, prompting: bool
) -> Tail:
    """Returns the rendered text that follows the content of the assistant's message at index `turn`."""
    before, later = [*messages[:turn], _marked(messages[turn])], messages[turn + 1 :]
    _, found, text = chat.render(source, [*before, *later], prompting=prompting).partition(_MARK)
    if not found:
        raise GroupwiseError(f"{source}: the model's chat template leaves out message {turn + 1}, the assistant's.")
    # Up to the next message's own text, in which a special token would end nothing.
    gap = chat.render(source, [*before, *({**each, "content": _NEXT} for each in later)]).partition(_MARK)[2]
    gap = gap.partition(_NEXT)[0]
    added = chat.tokenizer.added_tokens_decoder
    stop_ids = {*stop_ids, *call_stop_ids(chat)} if "tool_calls" in messages[turn] else stop_ids
    token_ids = chat.encode(source, gap)["input_ids"]
    closers = [token for token in token_ids if token in stop_ids or (token in added and added[token].special)]
    # The closing tag of a call may be a special token too, and so may one that touches the end-of-turn token.
    reach = len(closers) if "tool_calls" in messages[turn] else 2 if chat.tokenizer.decode(closers[:2]) in gap else 1
    closers = [token for token in closers[:reach] if token in stop_ids] or closers
    closer = chat.tokenizer.decode(closers[:1]).strip()
    if closer and closer in gap:
        return Tail(text[gap.find(closer) :], closer)
    if "tool_calls" in messages[turn]:  # nothing tells the call's last brackets from what follows them
        return tail_of(chat, source, [*messages[:turn], _MARKED_TURN, *later], turn, stop_ids, prompting=prompting)
    return Tail(text, "")


def end_of_turn_ids(chat: Chat, declared: Collection[int]) -> set[int]:
    """Returns the id of the template's end-of-turn token, as a set that is empty if there is none.

    A base model's config may not list it among its stop tokens.
    """
    try:
        closer = tail_of(chat, "", [_USER, _MARKED_TURN], 1, declared, prompting=False).closer
    except GroupwiseError:  # there is no template, or it wants other messages
        return set()
    return (
        {chat.tokenizer.convert_tokens_to_ids(closer)} & chat.tokenizer.added_tokens_decoder.keys() if closer else set()
    )


def call_stop_ids(chat: Chat) -> frozenset[int]:
    """Returns the ids of the tokens with which the model ends a turn that calls a tool, and no other turn."""
    tokenizer, template = chat.tokenizer, str(chat.tokenizer.chat_template)
    encoded = [
        tokenizer.encode(each, add_special_tokens=False) for each in OPENS_A_RESULT + _ENDS_A_CALL if each in template
    ]
    return frozenset(ids[0] for ids in encoded if len(ids) == 1 and ids[0] != tokenizer.unk_token_id)


def assistant_spans(
    chat: Chat, source: str, messages: Sequence[Message], *, prompting: bool = False
) -> tuple[list[int], dict[int, Span]]:
    """Returns the chat's token ids, and each assistant turn's token span by message index.

    A span includes the turn's end-of-turn token.
    """
    if not chat.tokenizer.is_fast:
        raise GroupwiseError("Finding the assistant's turns needs a fast tokenizer. Load it with use_fast=True.")
    text = chat.render(source, messages, prompting=prompting)
    encoded = chat.encode(source, text, offsets=True)
    headers, spans, stop = _headers(chat, source), {}, 0
    for turn in (place for place, message in enumerate(messages) if message["role"] == "assistant"):
        start = _start(text, _with_other_turn(chat, source, messages, turn, prompting), headers, stop)
        tail = tail_of(chat, source, messages, turn, {chat.tokenizer.eos_token_id}, prompting=prompting)
        stop = len(text) - shared_length(text[::-1], tail.text[::-1])
        if tail.closer and not text.endswith(tail.text):
            raise GroupwiseError(
                f"{source}: the end of message {turn + 1} cannot be found, since the model's chat template lets it "
                "change later text. Pass this conversation as input_ids with an assistant_mask."
            )
        stop += len(tail.closer)
        inside = [
            place for place, (left, right) in enumerate(encoded["offset_mapping"]) if right > start and left < stop
        ]
        if inside:
            spans[turn] = (inside[0], inside[-1] + 1)
    return encoded["input_ids"], spans


def _marked(turn: Message) -> Message:
    """Returns a stand-in for an assistant turn whose content ends with the marker."""
    if "tool_calls" not in turn:
        return _MARKED_TURN
    calls = [{**call, "function": {"name": call["function"]["name"], "arguments": {}}} for call in turn["tool_calls"]]
    calls[-1]["function"]["arguments"]["mark"] = int(_MARK)
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_other_turn(chat: Chat, source: str, messages: Sequence[Message], turn: int, prompting: bool) -> str:
    def rendered(other: Message) -> str:
        return chat.render(source, [*messages[:turn], other, *messages[turn + 1 :]], prompting=prompting)

    try:
        return rendered(
            {"role": "assistant", "content": "#" if str(messages[turn]["content"]).lstrip()[:1] != "#" else "%"}
        )
    except GroupwiseError:  # a tool's result follows, and the template wants its call
        return rendered(_marked(messages[turn]))


def _headers(chat: Chat, source: str) -> tuple[str, str]:
    """Returns the generation prompt, and the part of it that a past turn keeps. A prefilled <think> may be lost."""
    asked, prompted = chat.render(source, [_USER]), chat.render(source, [_USER], prompting=True)
    start, past = shared_length(asked, prompted), chat.render(source, [_USER, _MARKED_TURN, _USER])
    return prompted[start:], prompted[start : shared_length(prompted, past)]


def _start(text: str, other: str, headers: tuple[str, str], earliest: int) -> int:
    (whole, lasting), parting = headers, shared_length(text, other)
    # A token that closes one turn may also open the next.
    found = text.rfind(lasting, max(earliest - len(lasting), 0), parting)
    if not lasting or found < 0:
        return parting
    return found + len(whole if text.startswith(whole, found) else lasting)
