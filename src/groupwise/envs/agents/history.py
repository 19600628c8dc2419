"""Finds the earlier exchange that a call goes on from. Messages are compared by their meaning.

Clients write a tool call's arguments anew, drop reasoning and strip spaces, and none of that makes another history.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import Any, Generic, TypeVar

from groupwise.reasoning import split_reasoning
from groupwise.types import Message

Exchange = TypeVar("Exchange")


class History(Generic[Exchange]):
    """An episode's exchanges, by the tools and messages that a call would have up to and with each one's answer."""

    def __init__(self) -> None:
        self._exchanges: defaultdict[bytes, list[tuple[list[str], Exchange]]] = defaultdict(list)

    def add(self, tools: Sequence[Any], messages: Sequence[Message], answer: Message, exchange: Exchange) -> None:
        before = _digests(tools, messages)[-1]
        # Some clients keep only the calls of a message that has any.
        for form in {
            _digest(before, each) for each in (answer, *[{**answer, "content": ""}] * ("tool_calls" in answer))
        }:
            self._exchanges[form].append((_call_ids(answer), exchange))

    def extended_by(self, tools: Sequence[Any], messages: Sequence[Message]) -> tuple[list[Exchange], int]:
        """Returns the exchanges that the longest start of `messages` may be, and how many messages that start has."""
        digests = _digests(tools, messages)
        for count in range(len(messages) - 1, 0, -1):
            if found := self._exchanges.get(digests[count]):
                same_ids = [exchange for ids, exchange in found if ids == _call_ids(messages[count - 1])]
                return same_ids or [exchange for _, exchange in found], count
        return [], 0


def _digests(tools: Sequence[Any], messages: Sequence[Message]) -> list[bytes]:
    """Returns a digest of the tools with each number of messages, from none to all."""
    return list(accumulate(messages, _digest, initial=json.dumps(tools, sort_keys=True).encode()))


def _digest(before: bytes, message: Message) -> bytes:
    text = message["content"].strip()
    if message["role"] == "assistant":
        text = " ".join(split_reasoning(text, "")[1].split())
    calls = json.dumps([call["function"] for call in message.get("tool_calls", ())], default=str)
    meaning = [message["role"], text, json.loads(calls, parse_float=_number)]
    return blake2b(before + json.dumps(meaning, sort_keys=True).encode()).digest()


def _number(text: str) -> int | float:
    """Reads 1.0 as 1, which is how JavaScript writes it."""
    return int(value) if (value := float(text)).is_integer() else value


def _call_ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ())]
