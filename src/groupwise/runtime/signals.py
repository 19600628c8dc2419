"""Ctrl-C, SIGTERM and SIGHUP. They stop work that can be done again at once, and wait for work that changes the run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

_ECHO_SECONDS = 1  # a launcher passes on a signal that the terminal may have sent already
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. Not SystemExit, which counts as a failure of the reward that it interrupts."""


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C, which waits for nothing. The run may be half-way through a change."""


@dataclass
class _Signals:
    allowed: bool = False
    deferred: bool = False  # even where it is allowed
    is_abandoned: bool = False
    waiting: type[KeyboardInterrupt] | None = None
    first_at: float | None = None

    def handle(self, number: int, _frame: Any) -> None:
        if self.first_at is None:
            self.first_at, self.waiting = monotonic(), KeyboardInterrupt if number == signal.SIGINT else Terminated
            self.deliver()
        elif number == signal.SIGINT and monotonic() - self.first_at > _ECHO_SECONDS:
            self.is_abandoned = True
            raise Abandoned

    def deliver(self) -> None:
        if self.allowed and not self.deferred and (kind := self.waiting) is not None:
            self.allowed, self.waiting = False, None
            raise kind


_SIGNALS = _Signals()


@contextmanager
def held_back(*, sigterm_too: bool) -> Iterator[None]:
    """Holds signals back until this block ends, or an `interruptible` one. A program's own handlers stay in place."""
    usual: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    usual |= dict.fromkeys(_ENDING if sigterm_too else (), signal.SIG_DFL)
    taken = [number for number in usual if _on_main_thread() and signal.getsignal(number) == usual[number]]
    for number in taken:
        signal.signal(number, _SIGNALS.handle)
    ends_the_process = False
    try:
        with exit_if_terminated():
            yield
            with interruptible():
                pass
    except GeneratorExit:  # a loop was left, and an exception raised here would only be printed
        ends_the_process = _SIGNALS.waiting is Terminated
        raise
    finally:
        for number in taken:
            signal.signal(number, usual[number])
        _SIGNALS.waiting = _SIGNALS.first_at = None
        _SIGNALS.deferred = _SIGNALS.is_abandoned = False
        if ends_the_process:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def exit_if_terminated() -> Iterator[None]:
    """Turns `Terminated` into the exit that SIGTERM would have caused."""
    try:
        yield
    except Terminated as error:
        leaving = SystemExit(128 + signal.SIGTERM)
        vars(leaving).update(vars(error))  # whether every rank has it
        raise leaving from None


def defer(deferred: bool) -> None:
    """Makes a signal wait through `interruptible` blocks too, until this is called with False."""
    _SIGNALS.deferred = deferred


def is_abandoned() -> bool:
    """Returns whether a second Ctrl-C has come."""
    return _SIGNALS.is_abandoned


def uninterrupted() -> AbstractContextManager[None]:
    """Holds signals back until this block ends, or until the run does if it is holding them back already."""
    is_held = _SIGNALS.handle in map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    return interruptible(False) if is_held else held_back(sigterm_too=True)


@contextmanager
def interruptible(allowed: bool = True) -> Iterator[None]:
    """Lets a signal raise within the block, at once."""
    if not _on_main_thread():
        yield
        return
    before = _SIGNALS.allowed
    try:
        _SIGNALS.allowed = allowed
        _SIGNALS.deliver()
        yield
    finally:
        _SIGNALS.allowed = before
    _SIGNALS.deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
