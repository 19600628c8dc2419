"""Builds the llguidance grammar of a turn that must call a tool, from the way the template writes the probe call."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from groupwise.data.chat.call_parsers import Parameters
from groupwise.errors import optional_package

_PROBE_NAME = "probe_tool"
_PROBE_ARGUMENTS = re.compile(r'\{\s*"probe_key"\s*:\s*"probe_value"\s*\}')
# One line, as json.dumps writes it. With free whitespace a weak model can go on for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"}


def call_grammar(example: str, parameters: Parameters, special_ids: Mapping[str, int]) -> str:
    """Returns the grammar of one call to any tool in `parameters`, written as `example` is.

    Arguments that are a JSON object follow the tool's schema. In other formats, all is free after the tool's name.
    `special_ids` are the special tokens in `example`, by their text.
    """
    rules = ["start: " + '"\\n"? "\\n"? ' * (not example.startswith(" ")) + "call"]  # as follow a reasoning block
    example = example.lstrip("\n")
    if arguments := _PROBE_ARGUMENTS.search(example):
        calls = []
        for number, (name, schema) in enumerate(parameters.items()):
            around, escaped = (example[: arguments.start()], example[arguments.end() :]), json.dumps(name)[1:-1]
            before, after = (_literal(each, escaped, special_ids) for each in around)
            calls.append(f"{before} arguments_{number} {after}")
            rules.append(f"arguments_{number}: {_json_rule(json.dumps(_closed(schema)))}")
    else:
        opening, _, rest = example.partition(_PROBE_NAME)
        # The name must end there. A tag that follows it may be another in a call without arguments.
        tags = [f"<[{each}]>" for each in special_ids.values()]
        touches_a_token = rest.startswith(tuple(special_ids))
        ending = f"({' | '.join(tags)})" if touches_a_token else json.dumps(rest[:1], ensure_ascii=False)
        calls = [f"{_literal(opening + _PROBE_NAME, name, special_ids)} {ending} rest" for name in parameters]
        rules += [f"rest: ({' | '.join(['TEXT', *tags])})*", "TEXT: /(?s:.+)/"]
    return str(_matcher().grammar_from_lark("\n".join([*rules, f"call: {' | '.join(calls)}"])))


def _literal(text: str, name: str, special_ids: Mapping[str, int]) -> str:
    """Writes fixed text in Lark, with `name` for the probe's. A special token can only be matched by its id."""
    tokens = "|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))) or "(?!)"
    return " ".join(
        f"<[{special_ids[part]}]>"
        if part in special_ids
        else json.dumps(part.replace(_PROBE_NAME, name), ensure_ascii=False)
        for part in re.split(f"({tokens})", text)
        if part
    )


def _closed(schema: Any) -> dict[str, Any]:
    """Returns the schema of an object. One that lists properties gets no others, since a function would refuse them."""
    schema = dict(schema) if isinstance(schema, Mapping) and schema else {"properties": {}}
    if "properties" in schema and _MAY_ADD_PROPERTIES.isdisjoint(schema):
        schema["additionalProperties"] = False
    return schema | {"type": "object"}


@lru_cache(maxsize=1024)
def _json_rule(schema: str) -> str:
    """Returns Lark for a JSON value of this schema, or for any object if llguidance cannot compile the schema."""
    exact, loose = (
        f"%json {json.dumps(each | {'x-guidance': _JSON_OPTIONS})}" for each in (json.loads(schema), {"type": "object"})
    )
    is_refused, _ = _matcher().validate_grammar_with_warnings(_matcher().grammar_from_lark(f"start: {exact}"))
    return loose if is_refused else exact


def _matcher() -> Any:
    return optional_package("llguidance", "agent").LLMatcher
