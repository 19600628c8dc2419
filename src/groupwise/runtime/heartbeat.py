"""Ends this process when another rank has died or is stuck, since the main thread may wait in a collective forever.

A thread on each rank joins an all-reduce every second, which fails once a process has ended. A rank whose reward holds
the GIL misses its beats too, so it is then probed through its own `TCPStore`, whose C++ thread needs no GIL.
"""

import atexit
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from threading import Event, Thread
from time import sleep
from typing import Any, NoReturn

import torch
from torch import distributed as dist

from groupwise.calling import PROGRESS
from groupwise.event_loop import Worker

LOST = "Another rank has died or stopped answering. The same command continues from the last checkpoint."
_SILENT_SECONDS = 30
_ANSWER_SECONDS = 10
_GRACE_SECONDS = 5  # a rank that has finished may leave a moment before this one
_SECONDS_BETWEEN_LOOKS = 3  # at the other ranks' progress


class Heartbeat:
    """A watchdog thread that checks that the other ranks are alive and making progress.

    It measures time in its own wake-ups and not by the clock, since this process may be the one that holds the GIL.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._watchers, self._ended = group, 0, Event()
        self._store = listening_store(_own_address())
        self._addresses: list[Any] = [None] * group.size()
        dist.all_gather_object(self._addresses, (self._store.host, self._store.port), group)
        self._client, self._asker = cache(self._connect), Worker()
        self._limit: tuple[float, str] | None = None
        self._first_store = self._connect(0)
        PROGRESS.report = self._report_progress
        self._thread = Thread(target=self._watch, name="groupwise-heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends the process if a rank is lost within this block. Outside it, ranks may work on their own, and exit."""
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    @contextmanager
    def limited(self, seconds: float, what: str) -> Iterator[None]:
        """Ends the process if no rank makes progress for `seconds` within this block.

        `what` goes into the error message. If blocks are nested, the outer limit applies.
        """
        outer = self._limit
        self._limit = outer or (seconds, what)
        try:
            with self.watched():
                yield
        finally:
            self._limit = outer

    def _watch(self) -> None:
        with suppress(RuntimeError, ValueError, TimeoutError):  # a connection has closed, or a rank is frozen
            self._beat()
        waited = 0
        while not self._ended.wait(1):
            waited = waited + 1 if self._watchers else 0
            if waited > _GRACE_SECONDS:
                _exit_with_error(LOST)

    def _beat(self) -> None:
        """Joins an all-reduce every second and enforces the progress limit. Raises when a rank is lost."""
        beat, silent, idle, limit, progress = None, 0, 0, None, None
        while not self._ended.wait(1):
            if beat is None or (beat.is_completed() and beat.wait()):
                beat, silent = dist.all_reduce(torch.zeros(1), group=self._group, async_op=True), 0
            elif (silent := silent + 1 if self._watchers else 0) >= _SILENT_SECONDS:
                self._ask(lambda: [self._client(rank).num_keys() for rank in range(self._group.size())])
                silent = 0
            idle, limit = idle + 1 if limit is self._limit else 0, self._limit
            if limit is None or not idle or idle % _SECONDS_BETWEEN_LOOKS:
                continue
            if (seen := self._ask(lambda: self._client(0).add("progress", 0))) != progress:
                idle, progress = 0, seen
            elif idle >= limit[0]:
                _exit_with_error(
                    f"A rank is stuck: none has made progress for {idle:,} seconds, {limit[1]}. The same command "
                    "continues from the last checkpoint."
                )

    def _ask(self, question: Callable[[], Any]) -> Any:
        """Runs a query to a rank's store, and raises `TimeoutError` if it gets no answer.

        It runs on another thread, since a frozen process accepts a connection and then says nothing.
        """
        answer = self._asker.submit(question)
        for _ in range(20 * _ANSWER_SECONDS):
            if not answer.done():
                sleep(0.05)
        return answer.result(0)

    def _connect(self, rank: int) -> dist.TCPStore:
        host, port = self._addresses[rank]
        return dist.TCPStore(host, port, timeout=timedelta(minutes=5))

    def _report_progress(self) -> None:
        with suppress(RuntimeError):  # the watcher says so if the first rank has died
            if self._watchers:
                self._first_store.add("progress", 1)

    def _end(self) -> None:
        self._ended.set()
        self._thread.join()


def listening_store(host: str) -> dist.TCPStore:
    """Returns a `TCPStore` server that listens only at `host`. By default torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _own_address() -> str:
    """Returns the address at which the other ranks can reach this machine."""
    family, kind, _, _, first_rank = socket.getaddrinfo(
        os.environ.get("MASTER_ADDR", socket.gethostname()), 1, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as route:
        route.connect(first_rank)  # this sends nothing
        return route.getsockname()[0]


def _exit_with_error(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(1)
