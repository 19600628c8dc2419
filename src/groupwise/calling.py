"""Helpers for calling users' code: naming it, copying its arguments, describing its errors and reporting progress."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from time import monotonic
from traceback import FrameSummary, TracebackException, extract_tb
from typing import Any

from groupwise.redaction import redacted

_PACKAGE = Path(__file__).parent


class Progress:
    """A hook that tells the other ranks, at most once a second, that this one is making progress."""

    def __init__(self) -> None:
        self.report: Callable[[], None] | None = None
        self._reported_at = 0.0

    def tick(self) -> None:
        if self.report is not None and monotonic() - self._reported_at >= 1:
            self._reported_at = monotonic()
            self.report()


PROGRESS = Progress()


def own_copy(value: Any) -> Any:
    """Returns a deep copy that users' code may change. What cannot be copied, such as a connection, is shared."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    try:
        return deepcopy(value)
    except (TypeError, RuntimeError):
        return value


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def traceback_of(error: BaseException) -> str:
    """Formats an exception without the frames through which groupwise called the user's code."""
    shown = TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if _is_theirs(frame)]
    return "".join(shown.format())


def _is_theirs(frame: FrameSummary) -> bool:
    file = Path(frame.filename)
    return not file.is_relative_to(_PACKAGE) and not {"asyncio", "concurrent"} & set(file.parts)


def described(error: BaseException) -> str:
    """Returns an exception's type and message, with secrets hidden, and the line of the user's code it came through."""
    theirs = list(filter(_is_theirs, extract_tb(error.__traceback__)))
    where = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {redacted(str(error))[:500]}{where}"
