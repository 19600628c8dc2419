"""Normalises chat messages (OpenAI, ShareGPT, Parquet) to the format that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from numpy import ndarray

from groupwise.data.limits import MAX_DEPTH
from groupwise.errors import GroupwiseError, quoted
from groupwise.types import Message, find_column

IMAGE_TYPES = ("image", "image_url")

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


def as_lists(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Replaces the object arrays that pandas makes of a Parquet file's lists with Python lists."""
    if type(value) is ndarray and value.dtype == object and depth:
        return [as_lists(item, depth - 1) for item in value]
    if type(value) is dict and ndarray in map(type, value.values()) and depth:
        return {key: as_lists(item, depth - 1) for key, item in value.items()}
    return value


def as_chat(value: Any) -> list[Message] | None:
    """Returns `value` as messages with `role` and `content` keys and standard roles, or None if it is not a chat."""
    value = as_lists(value)
    if not isinstance(value, list | tuple) or not value or not all(isinstance(each, Mapping) for each in value):
        return None
    messages = list(map(_standard, value))
    return messages if all(map(_is_message, messages)) else None


def is_chat(content: Any) -> bool:
    return as_chat(content) is not None


def normalized_messages(source: str, messages: Sequence[Message]) -> list[Message]:
    """Returns the messages in the form that chat templates take, with tool calls parsed and null keys dropped.

    OpenAI's logs hold a call's arguments as JSON text, and Parquet gives every message every key.
    """
    tidy: list[Message] = []
    for given in map(_standard, as_lists(messages)):
        message = {key: value for key, value in given.items() if value is not None and not _is_empty_list(value)}
        message |= {"role": given["role"].strip().lower(), "content": _text(source, given.get("content") or "")}
        if message["role"] in _CALLING_ROLES:
            calls = _parsed(message["content"])
            calls = [_call(source, call, padded=False) for call in (calls if isinstance(calls, list) else [calls])]
            message = {"role": "assistant", "content": "", "tool_calls": calls}
        elif "tool_calls" in message:
            message["tool_calls"] = [_call(source, call, padded=True) for call in message["tool_calls"]]
        tidy.append(message)
    return tidy


def with_system_column(messages: Sequence[Message], row: Mapping[str, Any]) -> list[Message]:
    """Prepends the row's `system` column, as ShareGPT may have, unless the chat starts with a system message."""
    system = row.get(find_column(row, "system") or "system")
    is_apart = isinstance(system, str) and system.strip() and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if is_apart else list(messages)


def tools_in(source: str, row: Mapping[str, Any]) -> tuple[Mapping[str, Any], ...]:
    """Returns the JSON schemas in a row's `tools` column, or none if it holds only prose or tool names."""
    cell = as_lists(row.get(find_column(row, "tools") or "tools"))
    tools = _parsed(cell)
    tools = list(map(_parsed, tools)) if isinstance(tools, list | tuple) else [tools]
    if not any(isinstance(tool, Mapping) or (isinstance(tool, str) and "{" in tool) for tool in tools):
        return ()
    functions = [_parsed(tool.get("function") or tool) if isinstance(tool, Mapping) else None for tool in tools]
    if not all(isinstance(function, Mapping) and isinstance(function.get("name"), str) for function in functions):
        raise GroupwiseError(f"{source}: 'tools' must be a list of JSON schemas with a name each, not {quoted(cell)}.")
    return tuple({"type": "function", "function": _schema(function)} for function in functions)


def joined(*contents: Any) -> Any:
    """Joins several messages' contents into one, with an empty line between them."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    spaced = [each for content in contents for each in ("\n\n", content)][1:]
    return [part for each in spaced for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _text(source: str, content: Any) -> Any:
    """Flattens a message's content parts to a string. Content with an image stays a list of parts."""
    if isinstance(content, str):
        return content
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", *IMAGE_TYPES):
            raise GroupwiseError(
                f"{source}: a message's parts must have the type text or image. One is {quoted(part)}."
            )
    parts = [{"type": "text", "text": str(p.get("text") or "")} if p["type"] == "text" else p for p in content]
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def _call(source: str, call: Any, *, padded: bool) -> Message:
    """Returns a stored call in the standard form. If it may be `padded` by Arrow, null arguments are dropped.

    Those in JSON text always stay, since there they were written.
    """
    try:
        function = call.get("function") or call
        name, arguments = function["name"], function.get("arguments") or {}
        arguments = _without_nulls(arguments) if padded and isinstance(arguments, Mapping) else arguments
        arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise GroupwiseError(
            f"{source}: a tool call needs a name, and a JSON object as its arguments. One is {quoted(call)}."
        ) from error
    return {"id": call.get("id") or call_id(0), "type": "function", "function": {"name": name, "arguments": arguments}}


def _standard(message: Message) -> Message:
    if not isinstance(message.get("role"), str):
        named = ((_KEYS.get(str(key).strip().lower(), key), value) for key, value in message.items())
        message = {key: value for key, value in named if value is not None}
    role = _ROLES.get(str(message.get("role")).strip().lower())
    return message if role is None else {**message, "role": role}


def _is_message(message: Message) -> bool:
    says_something = isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and says_something


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _parsed(value: Any) -> Any:
    """Parses JSON text, and returns any other value unchanged."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _schema(function: Any) -> Any:
    schema = {key: _parsed(value) if key == "parameters" else value for key, value in function.items()}
    return _without_nulls({key: value for key, value in schema.items() if (key, value) != ("type", "function")})


def _without_nulls(value: Any) -> Any:
    """Drops null keys at any depth. Parquet gives each mapping the keys of all the others, set to null."""
    value = value.tolist() if isinstance(value, ndarray) else value
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates demand nine letters and digits
