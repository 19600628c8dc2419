"""A prompt made from a row's columns."""

import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

from groupwise.errors import GroupwiseError
from groupwise.types import find_column

# Only a name in braces is special, so that JSON and \boxed{} need no escaping.
_NAME = r"[^\W\d][\w -]*"
_FIELD = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|\{{(?P<column>{_NAME})\}}")


def columns_in(template: str) -> list[str]:
    return list(dict.fromkeys(match["column"] for match in _FIELD.finditer(template) if match["column"]))


def filled(template: str, source: str, row: Mapping[str, Any]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match["literal"]:
            return match[0][1:-1]
        if (column := find_column(row, match["column"])) is None:
            raise GroupwiseError(
                f"prompt_template names {match[0]}, and {source} has no such column. It has: "
                f"{', '.join(map(str, row)) or 'none'}. For the braces as text, write {{{match[0]}}}."
            )
        if not isinstance(row[column], str | Number):
            raise GroupwiseError(
                f"{source}: prompt_template needs text or a number in {column!r}, not {row[column]!r:.80}."
            )
        return str(row[column])

    return _FIELD.sub(replacement, template)
