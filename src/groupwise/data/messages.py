"""Chats as people save them, in the one shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.types import Message


def is_chat(content: Any) -> bool:
    def is_message(message: Any) -> bool:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return False
        return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))

    return isinstance(content, list | tuple) and len(content) > 0 and all(map(is_message, content))


def tidied(source: str, messages: Sequence[Message]) -> list[Message]:
    """OpenAI's logs hold arguments as JSON text, and Parquet gives every message every key."""
    tidy: list[Message] = []
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None and value != []}
        message |= {"role": given["role"].strip().lower(), "content": _text(given.get("content") or "")}
        if "tool_calls" in message:
            message["tool_calls"] = [_call(source, call) for call in message["tool_calls"]]
        tidy.append(message)
    return tidy


def _text(content: Any) -> Any:
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        return "".join(str(part.get("text") or "") for part in content)
    return content


def _call(source: str, call: Any) -> Message:
    try:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GroupwiseError(
            f"{source}: a tool call needs a name, and a JSON object as its arguments. One is {call!r:.100}."
        ) from error
    return {"id": call.get("id") or call_id(0), "type": "function", "function": {"name": name, "arguments": arguments}}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates demand nine letters and digits
