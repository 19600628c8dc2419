"""Requests to a vLLM server. Each has a time limit, and none is under way while the weights change."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Condition
from typing import Any

from groupwise.errors import GroupwiseError, optional_package
from groupwise.event_loop import on_our_own_loop
from groupwise.redaction import Url, redacted

_MOST_AT_ONCE = 512  # each has a socket, and a process may often open only 1,024 files


class ServerError(GroupwiseError):
    """The server is gone, too slow, or refuses a request."""


class VllmServer:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = Url(url), timeout
        self.target: Mapping[str, str] = {}  # the part of a request that names the weights
        self.version = 0  # their optimizer steps
        self._http = optional_package("aiohttp", "vllm")
        self._changed, self._under_way, self._paused = Condition(), 0, False

    def call(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        """GET, or POST if there is a body."""
        reply = self.send(route, body)
        try:
            return reply.result()
        finally:
            reply.cancel()

    def send(self, route: str, body: Mapping[str, Any] | None = None, timeout: float | None = None) -> Future:
        return on_our_own_loop(self._request(route, body, timeout or self.timeout))

    def complete(self, body: Mapping[str, Any]) -> tuple[Future, int]:
        """The reply to come, and the version of the weights that will write it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._paused and self._under_way < _MOST_AT_ONCE)
            reply, version = self.send("/v1/completions", {**self.target, **body}), self.version
            self._under_way += 1
            reply.add_done_callback(self._count_off)
        return reply, version

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for this process's completions, and holds back new ones."""
        try:
            with self._changed:
                self._paused = True
                self._changed.wait_for(lambda: not self._under_way)
            yield
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def _count_off(self, _reply: Future) -> None:
        with self._changed:
            self._under_way -= 1
            self._changed.notify_all()

    async def _request(self, route: str, body: Mapping[str, Any] | None, timeout: float) -> Any:
        server, limit = f"The vLLM server at {self.url}", self._http.ClientTimeout(total=timeout)
        try:
            method = "GET" if body is None else "POST"
            access = {"headers": self.url.headers, "params": self.url.query}
            async with self._http.request(method, self.url + route, json=body, timeout=limit, **access) as reply:
                text = await reply.text()
        except TimeoutError:
            raise ServerError(
                f"{server} did not answer {route} within vllm_server_timeout={self.timeout:g} seconds. Restart it, or "
                "raise that."
            ) from None
        except self._http.ClientError as error:  # not as the cause, since a traceback would show its URL's query
            raise ServerError(f"{server} cannot be reached ({error}). Start it, and run this again.") from None
        if reply.status == 404 and not route.startswith("/v1/completions"):
            raise ServerError(
                f"{server} has no route {route}. Start it with scripts/serve_vllm.sh. ({redacted(text)[:200]})"
            )
        if not reply.ok:
            raise ServerError(
                f"{server} refused {route} with status {reply.status}; its log may say more. {redacted(text)[:400]}"
            )
        return json.loads(text) if text and reply.content_type == "application/json" else None
