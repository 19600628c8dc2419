"""Reads the option `constraint`, and turns it into a grammar of llguidance's."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from groupwise.checks import mapping, text
from groupwise.errors import GroupwiseError, optional_package, quoted, unknown_name
from groupwise.types import MISSING, as_scalar, find_field

_KINDS = ("json", "regex", "choice")
_FROM_A_COLUMN = "_column"
_NARROWING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# One line, as json.dumps writes it. With free whitespace a weak model can go on for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def checked_constraint(name: str, value: Any) -> dict[str, Any]:
    """Checks a constraint: one kind with its value, or one kind's column with its name."""
    keys = [*_KINDS, *(kind + _FROM_A_COLUMN for kind in _KINDS)]
    if not isinstance(value, Mapping) or len(given := mapping(name, value)) != 1:
        raise GroupwiseError(
            f"{name} must have exactly one of the keys {', '.join(keys)}, as in {{'regex': '[0-9]+'}}."
        )
    ((key, value),) = given.items()
    if (key := str(key).lower()) in ("json_schema", "schema"):
        raise GroupwiseError(f"The key of {name} for a schema is 'json', not {key!r}.")
    if key not in keys:
        raise unknown_name(f"key of {name}", key, keys)
    if key.endswith(_FROM_A_COLUMN):
        return {key: text(key, value)}
    _grammar(key, json.dumps(value := _plain(key, value)))
    return {key: value}


def column_of(constraint: Mapping[str, Any] | None) -> str | None:
    return next((name for key, name in (constraint or {}).items() if key.endswith(_FROM_A_COLUMN)), None)


def grammar_for(constraint: Mapping[str, Any] | None, row: Mapping[str, Any], label: str) -> str | None:
    """Returns a row's grammar, or None if it has no constraint."""
    if constraint is None:
        return None
    ((key, value),) = constraint.items()
    if not key.endswith(_FROM_A_COLUMN):
        return _grammar(key, json.dumps(value))
    if (cell := as_scalar(find_field(row, value))) is MISSING:
        raise GroupwiseError(f"{label} has no column {value!r}, which constraint names. Add it, empty for none.")
    if cell is None or (isinstance(cell, str | float) and (cell == "" or cell != cell)):
        return None
    try:
        return _grammar(kind := key.removesuffix(_FROM_A_COLUMN), json.dumps(_plain(kind, cell, is_a_cell=True)))
    except GroupwiseError as error:
        raise GroupwiseError(f"{label}, in the column {value!r}: {error}") from error


def either(grammars: Sequence[str]) -> str | None:
    """Returns the grammar that allows what any of these does, or None if there are none."""
    if len(grammars) < 2:
        return next(iter(grammars), None)
    read = (json.loads(each)["grammars"][0] if each.startswith("{") else {"lark_grammar": each} for each in grammars)
    parts = [each | {"name": f"g{number}"} for number, each in enumerate(read)]
    choice = {"lark_grammar": "start: " + " | ".join(f"@{each['name']}" for each in parts)}
    return json.dumps({"grammars": [choice, *parts]})


def _plain(kind: str, value: Any, *, is_a_cell: bool = False) -> Any:
    """Returns a constraint's value as JSON holds it. A schema or a list may come as JSON text, as in a CSV file."""
    if kind == "regex":
        return text("A regex", value)
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        plain = value.tolist() if hasattr(value, "tolist") else value
        value = json.loads(plain if isinstance(plain, str) else json.dumps(plain))
    except (TypeError, ValueError, RecursionError) as error:
        advice = ' Write choices as a list, such as ["yes", "no"].' * (kind == "choice")
        raise GroupwiseError(f"The constraint {quoted(value)} is not JSON: {error}.{advice}") from error
    if kind == "json":
        schema = mapping("A JSON schema", value)
        return _narrowing(_without_nulls(schema) if is_a_cell and not isinstance(plain, str) else schema)
    if not isinstance(value, list) or not value or not all(type(each) in (str, int) and each != "" for each in value):
        raise GroupwiseError(f"choice must be a list of texts, none of them empty, not {quoted(value)}.")
    return list(map(str, value))


def _narrowing(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses a dict that is no schema. Unknown keywords mean nothing in one, so it would allow any JSON."""
    if schema and _NARROWING.isdisjoint(schema):
        inner = next((key for key in ("schema", "json_schema", "parameters") if key in schema), None)
        fix = f"Give only what is under {inner!r}." if inner else "Begin as in {'type': 'object', 'properties': ...}."
        raise GroupwiseError(f"The schema {quoted(schema)} would allow any JSON. {fix}")
    return schema


def _without_nulls(schema: Any) -> Any:
    """Drops the nulls with which Arrow pads one row's schema to the keys of all. Only a literal value can be null."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    literals = {key for key in ("const", "enum", "default", "examples") if key in schema}
    is_narrowed = any(schema.get(key) is not None for key in _NARROWING)
    literals -= {key for key in literals if schema[key] is None and (key != "const" or is_narrowed)}
    kept = {key: value for key, value in schema.items() if key in literals or value is not None}
    return {key: value if key in literals else _without_nulls(value) for key, value in kept.items()}


@lru_cache(maxsize=1024)
def _grammar(kind: str, as_json: str) -> str:
    matcher, value = optional_package("llguidance", "constraints").LLMatcher, json.loads(as_json)
    if kind == "json":
        grammar = matcher.grammar_from_json_schema(value, defaults=_JSON_LAYOUT)
    elif kind == "regex":
        grammar = matcher.grammar_from_regex(value)
    else:
        grammar = matcher.grammar_from_lark(f"start: {' | '.join(json.dumps(each) for each in value)}")
    if error := matcher.validate_grammar(grammar):
        raise GroupwiseError(f"The constraint {quoted(value)} cannot be applied exactly: {error.strip()}")
    return str(grammar)
