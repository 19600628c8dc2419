"""Finds the tool calls in a turn. Their format is detected by rendering a probe call and parsing it back."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from groupwise.data.chat import call_parsers as parsers
from groupwise.data.chat.call_parsers import Call, CallParser, Parameters
from groupwise.data.chat.literals import Cursor
from groupwise.data.chat.template import PROBE_CALL, PROBE_CHAT, PROBE_TOOL, Chat
from groupwise.data.chat.turns import assistant_spans, end_of_turn_ids, tail_of
from groupwise.reasoning import CLOSING_TAGS, harmony_messages, is_harmony, leading_reasoning

# (a turn's text, the tag that closes reasoning which the prompt opened, the tools' parameters) -> (the text before the
# calls, the calls). Raises ValueError on a malformed call.
CallReader = Callable[[str, str | None, Parameters], tuple[str, list[Call]]]

_REASONING_TAGS = "|".join(re.escape(tag) for pair in CLOSING_TAGS.items() for tag in pair)


class CallFormat(NamedTuple):
    """How a chat template writes a tool call."""

    example: str  # the probe call, without reasoning before it or the token that ends its turn
    read: CallReader | None  # None if no built-in reader fits


def call_format(chat: Chat) -> CallFormat:
    """Detects the template's call format."""
    example = _probe_call(Chat(chat.tokenizer, chat.template_kwargs, [PROBE_TOOL]))
    for reader in _readers(example):
        with suppress(ValueError):
            if reader(example, None, {})[1] == [PROBE_CALL]:
                return CallFormat(example, reader)
    return CallFormat(example, None)


def _probe_call(chat: Chat) -> str:
    token_ids, spans = assistant_spans(chat, "tools", PROBE_CHAT)
    declared = {chat.tokenizer.eos_token_id}
    closer = tail_of(chat, "tools", PROBE_CHAT, 1, declared | end_of_turn_ids(chat, declared), prompting=False).closer
    start, stop = spans[1]
    text = chat.tokenizer.decode(token_ids[start : None if closer else stop], clean_up_tokenization_spaces=False)
    text = text[: text.find(closer, text.find("probe_value"))] if closer else text
    return re.split(_REASONING_TAGS, text)[-1]


def _readers(example: str) -> Iterator[CallReader]:
    """Yields a reader for each format, with the opening that the example would have in that format."""
    if is_harmony(example, None):
        yield _read_harmony
    if not (before_json := example.partition("{")[0].strip().removesuffix("[").strip()):
        yield partial(_scan, "", parsers.bare_json_call)
    openings = {
        parsers.json_calls: before_json,
        parsers.function_tags_call: "<tool_call>",
        parsers.key_tags_call: "<tool_call>",
        parsers.gemma_call: "<|tool_call>",
        parsers.python_calls: example.partition("[probe_tool(")[0].strip(),
    }
    yield from (partial(_scan, opening, parse) for parse, opening in openings.items() if opening)


def _scan(
    opening: str, parse: CallParser, text: str, closing: str | None, parameters: Parameters
) -> tuple[str, list[Call]]:
    """Reads a turn from left to right, so that a call inside reasoning and a tag inside an argument are only text.

    With no `opening`, a call can only stand at the start of the turn or right after reasoning.
    """
    thoughts, place = leading_reasoning(text, closing)
    if place is None:
        return text, []
    marks = re.compile(f"{re.escape(opening)}|{_REASONING_TAGS}" if opening else _REASONING_TAGS)
    cursor, has_reasoned, first = Cursor(text, place), bool(thoughts), len(text)
    calls: list[Call] = []
    while True:
        place = cursor.place
        if not opening and (calls := parse(cursor, parameters)):
            return text[:place], calls
        if (mark := marks.search(text, cursor.place)) is None:
            break
        cursor.place = mark.end()
        if mark[0] == opening:
            first = min(first, mark.start())
            calls += parse(cursor, parameters)
        elif mark[0] in CLOSING_TAGS:
            if (end := text.find(CLOSING_TAGS[mark[0]], cursor.place)) < 0:
                break
            cursor.place, has_reasoned = end + len(CLOSING_TAGS[mark[0]]), True
        elif not has_reasoned:  # some models leave out the opening tag
            calls, has_reasoned, first = [], True, len(text)
    return text[:first], calls


def _read_harmony(text: str, closing: str | None, _parameters: Parameters) -> tuple[str, list[Call]]:
    for message in harmony_messages(text, closing):
        if message.recipient is not None:
            return text[: message.start], [parsers.harmony_call(message.recipient, message.body)]
    return text, []
