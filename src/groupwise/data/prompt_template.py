"""Fills in `prompt_template`, which builds a prompt from a row's columns."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Number
from typing import Any

from groupwise.errors import GroupwiseError, quoted
from groupwise.special_tokens import Authored
from groupwise.types import MISSING, find_field

# Only a name in braces is special, so that JSON and \boxed{} need no escaping.
_NAME = r"[^\W\d][\w -]*(?:\.\w[\w -]*)*"
_FIELD = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|\{{(?P<column>{_NAME})\}}")


@lru_cache(maxsize=16)
def columns_in(template: str) -> list[str]:
    return list(dict.fromkeys(match["column"] for match in _FIELD.finditer(template) if match["column"]))


def filled(template: str, source: str, row: Mapping[str, Any], escaped: Callable[[str], str]) -> str:
    """Fills the template from a row. In a chat its own special tokens stay tokens, and the columns' are `escaped`."""
    values = {name: _text(name, source, row) for name in columns_in(template)}
    if not any(value.strip() for value in values.values()):
        raise GroupwiseError(f"{source} has nothing in {', '.join(map(repr, values))}, so it asks nothing. Remove it.")

    def made(change: Callable[[str], str]) -> str:
        return _FIELD.sub(
            lambda match: match[0][1:-1] if match["literal"] else change(values[match["column"]]), template
        )

    return made(str) if escaped(template) == template else Authored(made(str), made(escaped))


def _text(name: str, source: str, row: Mapping[str, Any]) -> str:
    if (value := find_field(row, name)) is MISSING:
        inner = find_field(row, parent) if (parent := name.rpartition(".")[0]) else None
        known = [f"{parent}.{key}" for key in inner] if isinstance(inner, Mapping) else row
        raise GroupwiseError(
            f"prompt_template names {{{name}}}, and {source} has no such column. It has: "
            f"{', '.join(map(str, known)) or 'none'}. For the braces as text, write {{{{{name}}}}}."
        )
    if not isinstance(value, str | Number) or value != value:
        raise GroupwiseError(f"{source}: prompt_template needs text or a number in {name!r}, not {quoted(value)}.")
    return str(value)


def with_dotted_names_as_text(template: str) -> str:
    """Escapes a template's dotted names, such as {a.b}, to keep their meaning from before they named nested fields."""
    return _FIELD.sub(lambda match: f"{{{match[0]}}}" if "." in (match["column"] or "") else match[0], template)
