"""Chats as people save them, in the one shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.types import Message

IMAGE_TYPES = ("image", "image_url")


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
        message |= {"role": given["role"].strip().lower(), "content": _text(source, given.get("content") or "")}
        if "tool_calls" in message:
            message["tool_calls"] = [_call(source, call) for call in message["tool_calls"]]
        tidy.append(message)
    return tidy


def joined(*contents: Any) -> Any:
    """Messages' contents as one, with an empty line between them."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    spaced = [each for content in contents for each in ("\n\n", content)][1:]
    return [part for each in spaced for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _text(source: str, content: Any) -> Any:
    """Only content with an image stays in parts."""
    if isinstance(content, str):
        return content
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", *IMAGE_TYPES):
            raise GroupwiseError(f"{source}: a message's parts must have the type text or image. One is {part!r:.80}.")
    parts = [{"type": "text", "text": str(p.get("text") or "")} if p["type"] == "text" else p for p in content]
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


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
