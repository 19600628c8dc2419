"""Worker processes for synchronous rewards. Each is a loky pool of one, so that killing it loses no other call."""

import asyncio
import multiprocessing
import os
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from math import inf
from threading import Event, Lock, Thread
from time import monotonic
from typing import Any
from uuid import uuid4

from groupwise.calling import described
from groupwise.errors import GroupwiseError
from groupwise.rewards.calls import Call, Failure, Outcome

_functions: dict[str, Callable[..., Any]] = {}  # filled only in a worker process


class _Worker:
    def __init__(self, mark: str, functions: Mapping[str, bytes]) -> None:
        from loky import ProcessPoolExecutor

        from groupwise.rewards.reaper import VARIABLE

        # Unlike spawn, loky does not run the user's script again in the worker.
        self.mark, self.pool = mark, ProcessPoolExecutor(1, env={VARIABLE: mark, "OMP_NUM_THREADS": "1"})
        self.pending: Future | None = self.pool.submit(_load, functions)
        self.result: Future | None = None  # of the call that it is running
        self.deadline = inf


class WorkerPool:
    """A pool of reward workers. They start when first needed, and stop when the outermost `in_use` exits.

    A thread hands out the calls, so that they go on while the caller samples. Only that thread touches the workers.
    """

    def __init__(self, size: int, functions: Mapping[str, Callable[..., Any]], timeout: float | None) -> None:
        self._size, self._timeout, self._mark, self._numbers = size, timeout, uuid4().hex, count()
        self._functions = {name: _pickled(name, function) for name, function in functions.items()}
        self._workers: list[_Worker] = []
        self._waiting: deque[tuple[Call, Future]] = deque()
        self._reaper: ExitStack | None = None
        self._thread: Thread | None = None
        self._changed, self._lock, self._users = Event(), Lock(), 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._thread is not None:
                    self._changed.set()
                    self._thread.join()
                    self._thread = None

    def submit(self, call: Call) -> "Future[Outcome | Failure]":
        """Queues a call. Its timeout starts when a worker that is ready takes it. Cancelling it kills that worker."""
        result: Future[Outcome | Failure] = Future()
        result.add_done_callback(lambda _: self._changed.set())
        with self._lock:
            if not self._users:
                result.cancel()
                return result
            self._waiting.append((call, result))
            if self._thread is None:
                self._thread = Thread(target=self._dispatch, name="groupwise-reward-workers", daemon=True)
                self._thread.start()
        self._changed.set()
        return result

    def _dispatch(self) -> None:
        while self._users:
            self._changed.clear()
            try:
                self._collect()
                self._hand_out()
            except Exception as error:  # as when no process can be started, which would fail every other call too
                while self._waiting:
                    _settle(self._waiting.popleft()[1], error)
            left = min((each.deadline for each in self._workers), default=inf) - monotonic()
            self._changed.wait(min(max(left, 0), 3600) if self._users else 0)
        for result in [*(each.result for each in self._workers if each.result), *(each for _, each in self._waiting)]:
            result.cancel()
        self._waiting.clear()
        self._kill(list(self._workers), self._mark)
        if self._reaper is not None:
            self._reaper.close()
            self._reaper = None

    def _collect(self) -> None:
        for worker in list(self._workers):
            pending, result = worker.pending, worker.result
            if result is not None and result.cancelled():
                self._kill([worker], worker.mark)
            elif pending is not None and (pending.done() or monotonic() >= worker.deadline):
                try:
                    outcome = self._taken_from(worker, pending)
                except GroupwiseError as error:
                    if result is None:
                        raise
                    outcome = error
                if result is not None:
                    _settle(result, outcome)

    def _hand_out(self) -> None:
        from groupwise.rewards import reaper

        waiting = self._waiting
        for worker in list(self._workers):
            while waiting and waiting[0][1].cancelled():
                waiting.popleft()
            if waiting and worker.pending is None:
                try:
                    worker.pending = worker.pool.submit(_make, waiting[0][0])
                except BrokenExecutor:  # it died while it was idle
                    self._kill([worker], worker.mark)
                else:
                    worker.result, worker.deadline = waiting.popleft()[1], monotonic() + (self._timeout or inf)
                    worker.pending.add_done_callback(lambda _: self._changed.set())
        starting = sum(each.pending is not None and each.result is None for each in self._workers)
        for _ in range(min(len(waiting) - starting, self._size - len(self._workers))):
            if self._reaper is None:
                self._reaper = ExitStack()
                self._reaper.enter_context(reaper.watching(self._mark))
            self._workers.append(worker := _Worker(f"{self._mark}/{next(self._numbers)}/", self._functions))
            assert worker.pending is not None
            worker.pending.add_done_callback(lambda _: self._changed.set())

    def _taken_from(self, worker: _Worker, pending: Future) -> Any:
        was_starting, is_done = worker.result is None, pending.done()
        worker.pending, worker.result, worker.deadline = None, None, inf
        if is_done and (error := pending.exception()) is None:
            return pending.result()
        self._kill([worker], worker.mark)
        if not is_done:
            return Failure(None)
        if was_starting:
            raise GroupwiseError(f"A reward worker could not start: {error}") from error
        if isinstance(error, BrokenExecutor):
            return Failure("ended its worker process, by a crash, an exit or a lack of memory")
        raise GroupwiseError(
            f"A reward's arguments or result cannot be sent between processes: {error} Keep only data in the rows, or "
            "remove reward_workers."
        ).caused_by("reward") from error

    def _kill(self, workers: list[_Worker], mark: str) -> None:
        from groupwise.rewards.reaper import kill_marked

        kill_marked(mark)
        for worker in workers:
            worker.pool.shutdown(kill_workers=True)
            self._workers.remove(worker)


def _settle(result: Future, outcome: object) -> None:
    with suppress(InvalidStateError):  # it has been cancelled
        result.set_exception(outcome) if isinstance(outcome, BaseException) else result.set_result(outcome)


def _pickled(name: str, function: Callable[..., Any]) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise GroupwiseError(
            f"Reward {name!r} cannot be sent to a worker process: {error}. Open connections inside the function, or "
            "remove reward_workers."
        ) from error


def _load(functions: Mapping[str, bytes]) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # Ctrl-C is the trainer's to handle, and a group of its own holds its children
    multiprocessing.set_start_method(None, force=True)  # loky's own would break a reward's use of processes
    _functions.update({name: pickle.loads(data) for name, data in functions.items()})


def _make(call: Call) -> Outcome | Failure:
    async def awaited(result: Awaitable[Any]) -> Any:
        return await result

    try:
        outcome = call.made(_functions[call.name])
        if isinstance(outcome.result, Awaitable):
            outcome.result = asyncio.run(awaited(outcome.result))
    except (Exception, SystemExit) as error:
        return Failure(f"raised {described(error)}")
    return outcome
