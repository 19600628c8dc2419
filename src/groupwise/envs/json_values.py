"""Converts the values that datasets hold to ones that JSON can carry to a server."""

from base64 import b64encode
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from io import BytesIO
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def as_json(value: Any) -> Any:
    """Returns the value in JSON's own types, and raises TypeError if it has no such form.

    Dates become ISO 8601, durations seconds, arrays lists, bytes base64, and pictures `data:` URLs of a PNG.
    """
    if isinstance(value, Enum):
        return as_json(value.value)
    if isinstance(value, np.datetime64 | np.timedelta64):  # in nanoseconds, tolist would give a bare count
        return as_json(value.astype(f"{value.dtype.char}8[us]").item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return as_json(list(value) if value.ndim else value[()])
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' nulls
        return None
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(as_json(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Set):
        return [as_json(item) for item in (sorted(value, key=repr) if isinstance(value, Set) else value)]
    return _converted(value)


def _converted(value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal | Fraction | UUID | PurePath):
        return str(value)
    if hasattr(value, "getbands"):  # Pillow's, which may not be installed
        (value if value.mode in _PNG_MODES else value.convert("RGB")).save(file := BytesIO(), "PNG")
        return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
    if is_dataclass(value) and not isinstance(value, type):
        return as_json({each.name: getattr(value, each.name) for each in fields(value)})
    for method in ("tolist", "model_dump"):  # NumPy and torch, pydantic
        if hasattr(type(value), method):
            return as_json(getattr(value, method)())
    raise TypeError(f"JSON has no form for a {type(value).__name__}")
