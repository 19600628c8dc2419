"""Parses the tool calls that a model writes. Their format is detected by rendering a probe call and parsing it back."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from groupwise.data.chat.template import PROBE_CALL, PROBE_CHAT, PROBE_TOOL, Chat
from groupwise.data.chat.turns import assistant_spans
from groupwise.errors import GroupwiseError

Call = dict[str, Any]  # name and arguments
# (a turn's text, the tools' schemas) -> (the text before the calls, the calls). Raises ValueError on a malformed call.
CallReader = Callable[[str, Sequence[Mapping[str, Any]]], tuple[str, list[Call]]]


class _Tags(NamedTuple):
    call: str
    argument: str


_TAGGED = (
    _Tags(r"\s*<function=([^>\n]+)>(.*?)</function>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    _Tags(r"\s*([\w.-]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)


def call_reader(chat: Chat) -> CallReader:
    """Returns the parser for this template's tool-call format, and raises if no built-in one fits."""
    token_ids, spans = assistant_spans(Chat(chat.tokenizer, chat.template_kwargs, [PROBE_TOOL]), "tools", PROBE_CHAT)
    written = chat.tokenizer.decode(token_ids[slice(*spans[1])][:-1]).rpartition("</think>")[2]
    opening = written.partition("{")[0].strip().removesuffix("[").strip()
    readers = [partial(_read_json, opening) if opening else _read_bare_json, *(partial(_read_tags, t) for t in _TAGGED)]
    for reader in readers:
        try:
            if reader(written, [PROBE_TOOL])[1] == [PROBE_CALL]:
                return reader
        except ValueError:
            continue
    raise GroupwiseError(
        f"This model writes a tool call as {written.strip()!r:.150}, which groupwise cannot read by itself. "
        "Set tokenizer.response_template, which transformers' guide to response parsing describes."
    )


def _read_json(opening: str, text: str, _tools: object) -> tuple[str, list[Call]]:
    said, *parts = text.split(opening)
    values = [json.JSONDecoder().raw_decode(part.lstrip())[0] for part in parts]
    return said, [checked(call) for value in values for call in (value if isinstance(value, list) else [value])]


def _read_bare_json(text: str, _tools: object) -> tuple[str, list[Call]]:
    """Parses a turn that is one JSON tool call, as Llama 3 writes it. Any other JSON is an ordinary answer."""
    body = text.strip().removeprefix("<|python_tag|>")
    if not re.match(r'\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(parameters|arguments)"', body):
        return text, []
    return "", [checked(json.loads(body))]


def _read_tags(tags: _Tags, text: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[Call]]:
    said, *parts = text.split("<tool_call>")
    parameters = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    calls = []
    for part in parts:
        if not (match := re.match(tags.call, part, re.DOTALL)):
            raise ValueError(part)
        schemas = parameters.get(match[1], {})
        pairs = re.findall(tags.argument, match[2], re.DOTALL)
        calls.append(
            {"name": match[1], "arguments": {key: _typed(value, schemas.get(key, {})) for key, value in pairs}}
        )
    return said, calls


def _typed(value: str, schema: Mapping[str, Any]) -> Any:
    """Converts an argument's text to its schema's type. Between tags, only the schema tells "7" from 7."""
    if "string" in schema.get("type", "string"):
        return value
    return json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))


def checked(call: Any) -> Call:
    """Returns a tool call as a dict of `name` and `arguments`, and raises ValueError if it is malformed."""
    if isinstance(call, Mapping) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, Mapping):
            return {"name": call["name"], "arguments": dict(arguments)}
    raise ValueError(call)
