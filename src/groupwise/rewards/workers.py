"""Worker processes for synchronous rewards. Each is a loky pool of one, so that killing it loses no other call."""

import asyncio
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from itertools import count
from math import inf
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
        self.place: int | None = None  # index of the call that it is running
        self.deadline = inf


class WorkerPool:
    """A pool of reward workers. They start when first needed, and stop when the outermost `in_use` exits."""

    def __init__(self, size: int, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._size, self._mark, self._numbers = size, uuid4().hex, count()
        self._functions = {name: _pickled(name, function) for name, function in functions.items()}
        self._workers: list[_Worker] = []
        self._reaper: subprocess.Popen | None = None
        self._users = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._reaper is not None:
                self._kill(list(self._workers), self._mark)
                self._reaper.kill()
                self._reaper.wait()
                self._reaper = None

    def outcomes(self, calls: Sequence[Call], seconds: float | None) -> Generator[tuple[int, Outcome | Failure]]:
        """Runs the calls, and yields each one's index and outcome as it finishes.

        A call's timeout starts when a worker that is ready takes it.
        """
        waiting = deque(enumerate(calls))
        try:
            while waiting or any(each.place is not None for each in self._workers):
                self._hand_out(waiting, seconds)
                busy = {each.pending: each for each in self._workers if each.pending is not None}
                left = min(each.deadline for each in busy.values()) - monotonic()
                wait(busy, min(max(left, 0), 3600), FIRST_COMPLETED)
                for pending, worker in busy.items():
                    if pending.done() or monotonic() >= worker.deadline:
                        place, outcome = worker.place, self._taken_from(worker, pending)
                        yield from [] if place is None else [(place, outcome)]
        finally:
            for worker in [each for each in self._workers if each.place is not None]:
                self._kill([worker], worker.mark)

    def _hand_out(self, waiting: deque[tuple[int, Call]], seconds: float | None) -> None:
        from groupwise.rewards import reaper

        for worker in list(self._workers):
            if waiting and worker.pending is None:
                try:
                    worker.pending = worker.pool.submit(_make, waiting[0][1])
                except BrokenExecutor:  # it died while it was idle
                    self._kill([worker], worker.mark)
                else:
                    worker.place, worker.deadline = waiting.popleft()[0], monotonic() + (seconds or inf)
        starting = sum(each.pending is not None and each.place is None for each in self._workers)
        for _ in range(min(len(waiting) - starting, self._size - len(self._workers))):
            command = [sys.executable, "-P", reaper.__file__, str(os.getpid()), self._mark]
            self._reaper = self._reaper or subprocess.Popen(command, start_new_session=True)
            self._workers.append(_Worker(f"{self._mark}/{next(self._numbers)}/", self._functions))

    def _taken_from(self, worker: _Worker, pending: Future) -> Any:
        was_starting, is_done = worker.place is None, pending.done()
        worker.pending, worker.place, worker.deadline = None, None, inf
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
        ) from error

    def _kill(self, workers: list[_Worker], mark: str) -> None:
        from groupwise.rewards.reaper import kill_marked

        kill_marked(mark)
        for worker in workers:
            worker.pool.shutdown(kill_workers=True)
            self._workers.remove(worker)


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
