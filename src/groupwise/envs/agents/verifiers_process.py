"""The child process in which verifiers runs: how it starts, takes requests and ends."""

import json
import os
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Thread, Timer
from typing import Any
from uuid import uuid4

from groupwise.envs.agents.agent import Running
from groupwise.envs.agents.command import ProgramFailed
from groupwise.rewards import reaper

RUNNER = Path(__file__).with_name("verifiers_runner.py")
# What a client of verifiers' calls by default, in place of its makers' cloud. Tool servers inherit it.
NO_DEFAULT_ENDPOINT = {"PRIME_INFERENCE_URL": "no-base-url-was-given"}

_LONGEST_OUTPUT = 1 << 12  # bytes
_SECONDS_TO_STOP = 8.0  # an episode. Less than a batch waits, so that the next one finds a stuck process gone
_SECONDS_TO_CLOSE = 10


class VerifiersFailed(ProgramFailed):
    """An error that the process has replied with. `output` is its traceback, if that says more."""

    def __init__(self, error: str, traceback: str) -> None:
        super().__init__(f"failed in verifiers: {error}")
        self.error, self.output = error, traceback


class VerifiersProcess:
    """The runner under an interpreter. Requests have a socket of their own, so whatever it prints does no harm."""

    def __init__(self, python: str) -> None:
        self._mark, self._numbers, self._lock = f"{uuid4().hex}/", count(), Lock()
        self._waiting, self._unsent = dict[int, Future](), SimpleQueue[bytes]()
        self._output, self._why_killed = b"", ""
        self.failure: ProgramFailed | None = None  # once it has ended
        with ExitStack() as stack:
            stack.enter_context(reaper.watching(self._mark))
            self._socket, theirs = map(stack.enter_context, socket.socketpair())
            self._process = subprocess.Popen(
                [python, "-P", RUNNER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | NO_DEFAULT_ENDPOINT | _past_any_proxy() | {reaper.VARIABLE: self._mark},
                start_new_session=True,
            )
            theirs.close()
            self._resources = stack.pop_all()
        self._readers = [_started(self._read_replies), _started(self._read_output)]
        self._writer, self._watcher = _started(self._write), _started(self._watch)

    def ask(self, action: str, **fields: Any) -> Running:
        """Sends a request, without waiting. Its result raises `ProgramFailed` for an error or the process's end."""
        (result := Future[Any]()).set_running_or_notify_cancel()
        with self._lock:
            if self.failure is not None:
                result.set_exception(self.failure)
                return Running(result, lambda: None)
            self._waiting[number := next(self._numbers)] = result
        self._send(number=number, action=action, **fields)

        def stop() -> Future:
            if not result.done():
                self._send(number=number, action="stop")
                (timer := Timer(_SECONDS_TO_STOP, self.kill, ["was stuck in code that blocks all episodes"])).start()
                result.add_done_callback(lambda _: timer.cancel())
            return result

        return Running(result, stop)

    def kill(self, why: str = "") -> None:
        self._why_killed = why
        self._process.kill()

    def close(self) -> None:
        """Lets it release its runtimes and tool servers, and then kills whatever is left."""
        with self._resources:
            self._unsent.put(b"")
            if not self._waiting:  # or else it is busy, as when loading is interrupted
                self._watcher.join(_SECONDS_TO_CLOSE)
            self.kill()
            self._watcher.join()

    def _send(self, **request: Any) -> None:
        self._unsent.put(json.dumps(request).encode() + b"\n")

    def _write(self) -> None:
        """Sends on a thread of its own, since a process that is stuck reads nothing."""
        with suppress(OSError):
            while line := self._unsent.get():
                self._socket.sendall(line)
            self._socket.shutdown(socket.SHUT_WR)

    def _read_replies(self) -> None:
        with suppress(OSError, ValueError), self._socket.makefile("rb") as lines:  # it may die within a line
            for reply in map(json.loads, lines):
                if reply.get("has_processes"):
                    reaper.kill_marked(f"{self._mark}{reply['number']}/")
                with self._lock:
                    if (result := self._waiting.pop(reply["number"], None)) is None:
                        continue
                if "error" in reply:
                    result.set_exception(VerifiersFailed(reply["error"], reply.get("traceback", "")))
                else:
                    result.set_result(reply["result"])

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while chunk := os.read(output.fileno(), 1 << 16):
                self._output = (self._output + chunk)[-_LONGEST_OUTPUT:]

    def _watch(self) -> None:
        """Waits for the process to end, and then fails the requests that are left."""
        code = self._process.wait()
        reaper.kill_group(self._process.pid)
        reaper.kill_marked(self._mark)
        for reader in self._readers:
            reader.join(1)
        output = "" if self._why_killed else self._output.decode(errors="replace")
        how = f"lost its verifiers process, which {self._why_killed or f'ended with status {code}'}"
        with self._lock:
            self.failure, left, self._waiting = ProgramFailed(how, output), self._waiting, {}
        for result in left.values():
            result.set_exception(self.failure)


def _started(work: Callable[[], None]) -> Thread:
    (thread := Thread(target=work, daemon=True)).start()
    return thread


def _past_any_proxy() -> dict[str, str]:
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {"no_proxy": exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1", "localhost")))}
