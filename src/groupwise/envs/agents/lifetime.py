"""A resource that lasts for as long as anyone uses it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from threading import Lock


class Shared:
    """A context that its first user opens and its last user closes. They may be on different threads."""

    def __init__(self, opened: Callable[[], AbstractContextManager[object]]) -> None:
        self._opened, self._stack, self._lock, self._users = opened, ExitStack(), Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._opened())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()
