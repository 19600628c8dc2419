"""A time limit on a plain function, which leaves it on the main thread, where its own signals work."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import wait
from time import monotonic
from typing import Any

from groupwise.calling import Worker

_RETRY_SECONDS = 0.05


class Overdue(BaseException):
    """Not an Exception, which the function might catch."""


def call_within(seconds: float | None, function: Callable[[], Any]) -> Any:
    if seconds is None:
        return function()
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        return _interrupted_after(seconds, function)
    worker = Worker()
    result = worker.submit(function)
    worker.retire()
    if wait([result], seconds).not_done:
        raise Overdue
    return result.result()


def _interrupted_after(seconds: float, function: Callable[[], Any]) -> Any:
    """By SIGVTALRM, since math-verify and others claim SIGALRM."""
    deadline, thread, returned = monotonic() + seconds, threading.get_ident(), threading.Event()

    def interrupt(*_: Any) -> None:
        nonlocal deadline
        if monotonic() >= deadline and not returned.is_set():
            deadline = monotonic() + 1  # time for its own clean-up, and then again if it carries on
            raise Overdue

    def watch() -> None:
        while not returned.wait(max(deadline - monotonic(), _RETRY_SECONDS)):
            signal.pthread_kill(thread, signal.SIGVTALRM)

    # The watcher ends a function that waits. The timer ends one that computes without letting other threads run.
    watcher, usual = threading.Thread(target=watch, daemon=True), signal.signal(signal.SIGVTALRM, interrupt)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _RETRY_SECONDS)
    try:
        try:
            return function()
        finally:
            returned.set()
    finally:
        returned.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        signal.signal(signal.SIGVTALRM, usual)
