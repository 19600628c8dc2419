"""Checksums of rows' values that are the same in every process, to tell one run's data from another's."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, time
from hashlib import blake2b
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

from groupwise.types import Prompt


def digest(value: Any) -> str:
    return blake2b(repr(_comparable(value)).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def contents_of(prompt: Prompt, is_read: Callable[[str], bool]) -> dict[str, Any]:
    """What a row gives to the model and the rewards, under the names by which a message calls each part."""
    pictures = [each.read_bytes() if isinstance(each, Path) else each for each in prompt.pictures]
    columns = {f"column {str(name).strip().lower()!r}": cell for name, cell in prompt.columns.items() if is_read(name)}
    return {"prompts": prompt.content, "pictures": pictures, **columns}


def extended(checksums: Mapping[str, str], rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """A checksum for each name, taken on over more rows."""
    sums = dict(checksums)
    for row in rows:
        for name, value in row.items():
            sums[name] = digest((sums.get(name), value))
    return sums


def _comparable(value: Any) -> Any:
    """Of an object that is not data, only the type counts: its text may hold its address in memory."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, bytes):
        return blake2b(value).hexdigest()
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if isinstance(value, Mapping | Set):
        return sorted(repr(_comparable(item)) for item in (value.items() if isinstance(value, Mapping) else value))
    if hasattr(value, "getpixel"):
        return value.size, _comparable(value.tobytes())
    if hasattr(value, "tolist"):
        return _comparable(value.tolist())
    if dataclasses.is_dataclass(value):
        return [_comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return str(value) if isinstance(value, str | Number | date | time | PurePath) else type(value).__name__
