"""Gives an argument that was written between tags its type. There, only the tool's schema tells "7" from 7."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from groupwise.data.chat.literals import Cursor

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def typed(text: str, key: str, parameters: Any) -> Any:
    """Converts the text of the argument `key` to a type that the schema `parameters` allows.

    It stays text if the schema names no type, or allows a string and none of its other types fits. Raises ValueError
    if it must be a value and is none.
    """
    schemas = [each for schema in _schemas_of(key, parameters) for each in _variants(schema, parameters, set())]
    types = {name for schema in schemas for name in _types(schema)}
    if types <= {"string"} or any(text in _choices(schema) for schema in schemas):
        return text
    if "string" not in types:
        return _value(text)
    with suppress(ValueError, RecursionError):
        name = _type_of(value := _value(text))
        if name != "string" and (name in types or (name == "integer" and "number" in types)):
            return value
    return text


def _value(text: str) -> Any:
    """Parses JSON, or a Python literal, as a template writes a value without `tojson`."""
    try:
        return json.loads(text)
    except ValueError:
        if not text.lstrip().startswith(("[", "(", "{", "True", "False", "None")):  # 007 is no number
            raise
    value = (cursor := Cursor(text)).literal()
    cursor.expect(r"\Z")
    return value


def _schemas_of(key: str, parameters: Any) -> list[Any]:
    objects = list(_variants(parameters, parameters, set()))
    listings = [each["properties"] for each in objects if isinstance(each.get("properties"), Mapping)]
    return [each[key] for each in listings if key in each] or [each.get("additionalProperties") for each in objects]


def _variants(schema: Any, root: Any, followed: set[str]) -> Iterator[Mapping[str, Any]]:
    """Yields a schema, and those that it combines or refers to."""
    if not isinstance(schema, Mapping):
        return
    yield schema
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#") and reference not in followed:
        followed.add(reference)
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        parts.append(target or {})
    for part in parts:
        yield from _variants(part, root, followed)


def _types(schema: Mapping[str, Any]) -> set[str]:
    types = {str(name).lower() for name in _listed(schema.get("type"))} or set(map(_type_of, _choices(schema)))
    types = types or {name for key, name in (("properties", "object"), ("items", "array")) if key in schema}
    is_open = not types and not schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    return types | ({"string"} if is_open else set()) | ({"null"} if schema.get("nullable") else set())


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
