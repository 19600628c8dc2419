"""Two background event loops: one for groupwise's own requests, and one for users' async code, which may block.

Users' code shares a loop, since a client or semaphore that two functions use is bound to one. So that a blocking call
does not stall that loop, the code between two awaits runs on another thread. The loop waits for it briefly, and then
goes on.
"""

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from threading import Event, Thread, get_ident
from time import monotonic
from typing import Any

_PATIENCE, _PATIENCE_WHILE_ONE_BLOCKS = 0.2, 0.01  # seconds


class Worker:
    """A daemon thread that runs jobs in order, since objects such as SQLite connections are bound to their thread.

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
        """Calls a function from inside a job. If it is async, runs it on the users' loop and waits for the result."""
        result = function(*arguments, **keywords)
        if not isinstance(result, Awaitable):
            return result
        self._awaited = on_the_users_loop(without_blocking(result))
        return self._awaited.result()

    def cancel(self) -> None:
        """Cancels the current async call. A synchronous call cannot be stopped from outside its thread."""
        if self._awaited is not None:
            self._awaited.cancel()

    def retire(self) -> None:
        """Lets the thread end after the jobs that are already submitted."""
        self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


def on_the_users_loop(coroutine: Coroutine[Any, Any, Any]) -> Future:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop("users"))


def on_our_own_loop(coroutine: Coroutine[Any, Any, Any]) -> Future:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop("requests"))


async def without_blocking(awaitable: Awaitable[Any]) -> Any:
    """Awaits users' code, and lets the loop go on whenever that blocks."""

    async def awaited() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would stop the loop for everyone
            raise RuntimeError(f"it called exit({error.code!r})") from error

    return await _step_by_step(awaited())


@types.coroutine
def _step_by_step(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    context, advance = copy_context(), partial(coroutine.send, None)
    while True:
        awaited, error = yield from _Step(partial(context.run, advance)).outcome().__await__()
        if isinstance(error, StopIteration):
            return error.value
        if error is not None:
            raise error
        try:
            advance = partial(coroutine.send, (yield awaited))
        except (Exception, asyncio.CancelledError) as thrown:
            advance = partial(coroutine.throw, thrown)


class _Step:
    """A coroutine's code from one await to the next, run on a thread. It may use the loop only while the loop waits."""

    blocking = 0  # how many steps the loop has gone on without

    def __init__(self, advance: Callable[[], Any]) -> None:
        self._advance, self._loop, self._hooks = advance, asyncio.get_running_loop(), sys.get_asyncgen_hooks()
        self._task: Any = asyncio.current_task()
        self._its_turn, self._wants_a_turn = Event(), Future[None]()
        self._its_turn.set()
        self._loop_thread, self._loop_moved_at = get_ident(), 0.0
        self._loop_place: object = None

    async def outcome(self) -> tuple[Any, BaseException | None]:
        """Runs the step, and returns what the coroutine awaits next, or what it raised."""
        thread, cancelled = _idle_threads().pop() if _idle_threads() else Worker(), False
        result = thread.submit(self._run)
        while wait([result], _PATIENCE_WHILE_ONE_BLOCKS if _Step.blocking else _PATIENCE).not_done:
            self._wants_a_turn = Future()
            self._its_turn.clear()
            _Step.blocking += 1
            try:
                await asyncio.wait(
                    map(asyncio.wrap_future, (result, self._wants_a_turn)), return_when="FIRST_COMPLETED"
                )
            except asyncio.CancelledError:  # it takes effect at the coroutine's next await, as it would have
                cancelled = True
                self._task.uncancel()
            _Step.blocking -= 1
            self._its_turn.set()
        if cancelled:
            self._task.cancel()
        thread.retire() if _idle_threads() else _idle_threads().append(thread)
        return result.result()

    def _run(self) -> tuple[Any, BaseException | None]:
        asyncio._set_running_loop(self._loop)
        sys.set_asyncgen_hooks(*self._hooks)
        if sys.version_info >= (3, 14):  # where the current task is kept for each thread
            asyncio.tasks._swap_current_task(self._loop, self._task)
        sys.setprofile(self._wait_for_a_turn)
        try:
            return self._advance(), None
        except BaseException as error:
            return None, error
        finally:
            sys.setprofile(None)

    def _wait_for_a_turn(self, frame: types.FrameType, event: str, called: Any) -> None:
        """Pauses a step that enters asyncio code until the loop waits for it again.

        This is the thread's profile hook, so it runs at every call and return.
        """
        if self._its_turn.is_set():
            return
        owners = (called, type(getattr(called, "__self__", None))) if event == "c_call" else ()
        modules = [frame.f_globals.get("__name__"), *(getattr(each, "__module__", None) for each in owners)]
        if any(map(_is_of_asyncio, modules)):
            if not self._wants_a_turn.done():
                self._wants_a_turn.set_result(None)
            while not self._is_loop_stuck() and not self._its_turn.wait(_PATIENCE):
                pass

    def _is_loop_stuck(self) -> bool:
        """Returns whether the loop has stood still in users' code for a while, as on a lock that this step holds.

        It could then never give the step a turn, and is as far from asyncio's state as if it had.
        """
        frame = sys._current_frames()[self._loop_thread]
        if (place := (frame, frame.f_lasti)) != self._loop_place:
            self._loop_place, self._loop_moved_at = place, monotonic()
        return not _is_of_asyncio(frame.f_globals.get("__name__")) and monotonic() - self._loop_moved_at > _PATIENCE


def _is_of_asyncio(module: object) -> bool:
    return str(module).startswith(("asyncio", "_asyncio", "anyio"))


@cache
def _idle_threads() -> list[Worker]:
    """Returns the pool of idle threads, which holds at most one. Until a step blocks, all run on the same thread."""
    return []


@cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    """Returns the named event loop, and starts it on first use.

    It lasts for the process, since async clients bind to their loop. It has its own thread, since a notebook already
    runs a loop.
    """
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name=f"groupwise-{name}", daemon=True).start()
    return loop
