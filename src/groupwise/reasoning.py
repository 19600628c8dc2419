"""How models mark their reasoning, and where it ends and the answer begins."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_FINAL_CHANNEL = "<|channel|>final<|message|>"

# How models open and close their reasoning.
REASONING = (
    ("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Nemotron, SmolLM3, Olmo
    ("<|channel|>analysis", _FINAL_CHANNEL),  # gpt-oss
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    *((f"<{tag}>", f"</{tag}>") for tag in ("thinking", "thought", "reasoning")),
)
CLOSING_TAGS = dict(REASONING)  # by opening tag
ANSWER_MARKUP = re.compile(r"<\|(?:return|end|START_RESPONSE|END_RESPONSE|(?:begin|end)_of_solution)\|>|<turn\|>")

_OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, CLOSING_TAGS))})(?:(?<=<\|channel>)thought\b)?")
# The recipient of a call may stand before the channel or after it.
_HARMONY_HEADER = re.compile(
    r"(?:<\|start\|>assistant)?\s*((?:to=[^\s<]+\s*)?<\|channel\|>(?:[^<]|<\|(?:constrain|channel)\|>)*)"
    r"(?:<\|message\|>)?"
)
_HARMONY_END = re.compile(rf"<\|end\|>\s*(?:<\|start\|>(?:assistant)?\Z)?|(?={re.escape(_FINAL_CHANNEL)})|\Z")


class HarmonyMessage(NamedTuple):
    """One of the messages that make up a turn in gpt-oss's format, harmony."""

    start: int  # of its header, in the turn's text
    is_reasoning: bool
    recipient: str | None  # a call has one, such as functions.add
    body: str


def closing_tag_for(prompt: str) -> str | None:
    """Returns the tag that ends the reasoning which a rendered prompt has opened, if it has opened any."""
    end = prompt.rstrip().removesuffix("thought").removesuffix("<|message|>")
    return next((closing for opening, closing in REASONING if end.endswith(opening)), None)


def unclosed_in(text: str) -> str | None:
    """Returns the tag that would end the reasoning which the start of a turn leaves open, if it does."""
    return next((closing for opening, closing in REASONING if text.rfind(opening) > text.rfind(closing)), None)


def split_reasoning(text: str, before: str) -> tuple[str, str]:
    """Splits a turn into its reasoning, without the tags, and its answer, without channel markup.

    `before` is the end of the prompt, which may have opened the reasoning. Reasoning that never closes leaves no
    answer. Once the answer has begun, a tag is part of it.
    """
    closing = closing_tag_for(before)
    if is_harmony(text, closing):
        messages = [each for each in harmony_messages(text, closing) if each.recipient is None]
        thoughts = [each.body for each in messages if each.is_reasoning]
        answer = _paragraphs([each.body for each in messages if not each.is_reasoning])
    else:
        thoughts, start = leading_reasoning(text, closing)
        answer = "" if start is None else text[start:]
    answer = ANSWER_MARKUP.sub("", answer)
    return _paragraphs(thoughts), answer.strip() if thoughts else answer


def leading_reasoning(text: str, closing: str | None) -> tuple[list[str], int | None]:
    """Returns the blocks of reasoning with which a turn starts, and where they end: None if the last never closes.

    `closing` is the tag that ends the reasoning which the prompt has opened, if any.
    """
    thoughts: list[str] = []
    place = 0
    while True:
        if (opening := _OPENING.match(text, place)) and closing in (None, CLOSING_TAGS[opening[1]]):
            closing, place = CLOSING_TAGS[opening[1]], opening.end()
        if closing is None:
            return thoughts, place
        if (end := text.find(closing, place)) < 0:
            return [*thoughts, text[place:]], None
        thoughts.append(text[place:end])
        place, closing = end + len(closing), None


def is_harmony(text: str, closing: str | None) -> bool:
    """Returns whether a turn is in gpt-oss's format. `closing` is as for `leading_reasoning`."""
    return closing == _FINAL_CHANNEL or _HARMONY_HEADER.match(text) is not None


def harmony_messages(text: str, closing: str | None) -> Iterator[HarmonyMessage]:
    """Yields the messages of a gpt-oss turn. A call ends the turn, so its body is all that follows its header."""
    place = 0
    while place < len(text):
        found = _HARMONY_HEADER.match(text, place)
        header, start = (found[1], found.end()) if found else ("", place)
        is_reasoning = "<|channel|>analysis" in header or (closing is not None and not place and not found)
        if recipient := re.search(r"\bto=([^\s<]+)", header):
            yield HarmonyMessage(place, is_reasoning, recipient[1], text[start:])
            return
        end = _HARMONY_END.search(text, start)
        assert end is not None
        yield HarmonyMessage(place, is_reasoning, None, text[start : end.start()])
        place = end.end()


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, texts)))
