"""Calling users' code, plain or async, on threads that cannot hold up the run or its exit."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from traceback import extract_tb
from typing import Any

from groupwise.redaction import redacted

_PACKAGE = Path(__file__).parent


class Progress:
    """Tells the other ranks, at most once a second, that this one is getting on."""

    def __init__(self) -> None:
        self.report: Callable[[], None] | None = None
        self._reported_at = 0.0

    def made(self) -> None:
        if self.report is not None and monotonic() - self._reported_at >= 1:
            self._reported_at = monotonic()
            self.report()


PROGRESS = Progress()


class Worker:
    """Runs jobs in turn on one thread, since things such as an SQLite connection belong to the one that made them.

    The standard executors join their threads at exit, so one call that hangs would keep the process alive.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._awaited: Future | None = None
        Thread(target=self._work, name="groupwise-worker", daemon=True).start()

    def submit(self, job: Callable[[], Any]) -> Future:
        self._jobs.put((future := Future[Any](), job))
        return future

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """For use in a job. The function may be async."""
        result = function(*arguments, **keywords)
        if not inspect.isawaitable(result):
            return result
        self._awaited = on_the_event_loop(result)
        return self._awaited.result()

    def cancel(self) -> None:
        """Ends an async call. Nothing can end a plain one from outside its thread."""
        if self._awaited is not None:
            self._awaited.cancel()

    def retire(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def on_the_event_loop(awaitable: Awaitable[Any]) -> Future:
    async def awaited() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would stop the loop for everyone
            raise RuntimeError(f"it called exit({error.code!r})") from error

    return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


def own_copy(value: Any) -> Any:
    """A deep copy for users' code to change. What cannot be copied, such as a connection, is shared."""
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


def described(error: BaseException) -> str:
    """An exception's type and message, without secrets, and the line of the user's function that it came through."""
    frames = [frame for frame in extract_tb(error.__traceback__) if not Path(frame.filename).is_relative_to(_PACKAGE)]
    theirs = [frame for frame in frames if not {"asyncio", "concurrent"} & set(Path(frame.filename).parts)]
    where = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    return f"{type(error).__name__}: {redacted(str(error))[:500]}{where}"


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since async clients bind to theirs; on its own thread, since a notebook has one."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="groupwise-async", daemon=True).start()
    return loop
