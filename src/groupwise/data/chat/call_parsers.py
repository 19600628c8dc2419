"""Parses each format's calls, from just after their opening. A malformed one raises ValueError."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from groupwise.data.chat.argument_types import typed
from groupwise.data.chat.literals import Cursor

Call = dict[str, Any]  # name and arguments
Parameters = Mapping[str, Any]  # the schema of each tool's arguments, by the tool's name
CallParser = Callable[[Cursor, Parameters], list[Call]]

_CALL_KEYS = {"id", "type", "name", "parameters", "arguments"}
_BEGINS_A_BARE_CALL = re.compile(
    r'\{\s*("type":\s*"function",\s*)?("name":\s*"[^"]*",\s*"(parameters|arguments)"|"(parameters|arguments)":\s*\{)'
)
_PYTHON_NAME = r"[\w.:/$@-]+"
_ENDS_AN_ARGUMENT = rf"\s*(?:,\s*{_PYTHON_NAME}\s*=|,?\s*\)\s*(?:,\s*{_PYTHON_NAME}\(|,?\s*\]\s*(?:<|\Z)))"


def json_calls(cursor: Cursor, _parameters: Parameters) -> list[Call]:
    """Parses `{"name": "add", "arguments": {"a": 2}}`, or a list of such."""
    value = cursor.json()
    return list(map(checked, value if isinstance(value, list) else [value]))


def bare_json_call(cursor: Cursor, parameters: Parameters) -> list[Call]:
    """Parses a turn that is one JSON call with no opening, as Llama 3 writes it. Any other is an ordinary answer."""
    if not cursor.take(r"(?:<\|python_tag\|>\s*)?(?=\{)"):
        return []
    start = cursor.place
    try:
        value = cursor.json()
    except ValueError:
        if _BEGINS_A_BARE_CALL.match(cursor.text, start):
            raise
        return []
    has_both = isinstance(value.get("name"), str) and ("parameters" in value or "arguments" in value)
    if not has_both or not (value.keys() <= _CALL_KEYS or value["name"] in parameters):
        return []
    cursor.expect(r"\Z")
    return [checked(value)]


def function_tags_call(cursor: Cursor, parameters: Parameters) -> list[Call]:
    """Parses `<function=add><parameter=a>2</parameter></function>`, as Qwen3.5 and Nemotron write it."""
    name = cursor.expect(r"<function=([^>\n]+)>")[1]
    argument = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
    return [_tagged(cursor, name, argument, "</function>", parameters)]


def key_tags_call(cursor: Cursor, parameters: Parameters) -> list[Call]:
    """Parses `add<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>`, as GLM writes it."""
    name = cursor.expect(r"([^\s<]+)")[1]
    argument = r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"
    return [_tagged(cursor, name, argument, "</tool_call>", parameters)]


def gemma_call(cursor: Cursor, _parameters: Parameters) -> list[Call]:
    """Parses `call:add{a:2,b:<|"|>text<|"|>}`, as Gemma 4 writes it."""
    return [{"name": cursor.expect(r"call:([^\s{<]+)\s*(?=\{)")[1], "arguments": cursor.literal()}]


def python_calls(cursor: Cursor, _parameters: Parameters) -> list[Call]:
    """Parses `[add(a=2, b='text'), now()]`, as LFM2.5 writes it."""
    calls = []
    cursor.expect(r"\[")
    for _ in cursor.items("]"):
        name = cursor.expect(rf"({_PYTHON_NAME})\(")[1]
        arguments = {
            cursor.expect(rf"({_PYTHON_NAME})\s*=")[1]: cursor.literal(_ENDS_AN_ARGUMENT) for _ in cursor.items(")")
        }
        calls.append({"name": name, "arguments": arguments})
    return calls


def harmony_call(recipient: str, body: str) -> Call:
    """Parses a message of gpt-oss's that has a recipient."""
    arguments = (cursor := Cursor(body)).json()
    cursor.expect(r"(?:<\|(?:call|end)\|>\s*)?\Z")  # its template has room for one call a turn
    return checked({"name": recipient.removeprefix("functions."), "arguments": arguments})


def checked(call: Any) -> Call:
    """Returns a tool call as a dict of `name` and `arguments`, and raises ValueError if it is malformed."""
    if isinstance(call, Mapping) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, Mapping):
            return {"name": call["name"], "arguments": dict(arguments)}
    raise ValueError(call)


def _tagged(cursor: Cursor, name: str, argument: str, closing: str, parameters: Parameters) -> Call:
    arguments = {}
    while not cursor.take(closing):
        key, text = cursor.expect(argument).groups()
        arguments[key] = typed(text, key, parameters.get(name))
    return {"name": name, "arguments": arguments}
