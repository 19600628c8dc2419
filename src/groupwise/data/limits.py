"""The limits on one row's size and nesting."""

from collections.abc import Mapping
from typing import Any

from groupwise.errors import GroupwiseError

MAX_CHARACTERS = 20_000_000
MAX_DEPTH = 64
MAX_DIGITS = 4300  # Python's limit for converting an int to text

_SMALLEST_TOO_LONG = 10**MAX_DIGITS


def check_limits(label: str, row: Mapping[str, Any]) -> None:
    """Checks that a row is within the limits on size, nesting and digits."""
    level: list[Any] = [row]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        size += len(level) + sum(len(value) for value in level if isinstance(value, str))
        if any(type(value) is int and abs(value) >= _SMALLEST_TOO_LONG for value in level):
            raise too_many_digits(label)
        holders = [v.values() if isinstance(v, Mapping) else v for v in level if isinstance(v, Mapping | list | tuple)]
        if size + sum(map(len, holders)) > MAX_CHARACTERS:
            raise too_large(label)
        if not (level := [item for holder in holders for item in holder]):
            return
    raise too_deep(label)


def too_large(label: str) -> GroupwiseError:
    return GroupwiseError(
        f"{label} has over {MAX_CHARACTERS:,} characters, which is the limit for a row. Keep large values in files of "
        "their own, and their paths in the row."
    )


def too_deep(label: str) -> GroupwiseError:
    return GroupwiseError(f"{label} is nested over {MAX_DEPTH} levels deep, which is the limit. Store that as text.")


def too_many_digits(label: str) -> GroupwiseError:
    return GroupwiseError(f"{label} has a number of over {MAX_DIGITS:,} digits, which is the limit. Store it as text.")
