"""The OpenAI-style server on loopback: its keys, its routes, and what it does with a retry."""

import asyncio
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.request import getproxies, proxy_bypass

from groupwise.envs.agents.agent import MODEL
from groupwise.envs.agents.calls import Answer, Api, ApiError, Call, Fields, Json
from groupwise.envs.agents.chat_api import ChatCompletions, Completions
from groupwise.envs.agents.lifetime import Shared
from groupwise.envs.agents.responses_api import Responses
from groupwise.errors import optional_package, quoted
from groupwise.event_loop import on_our_own_loop

LARGEST_BODY = 16 << 20  # bytes
ENDED = "This key is of no episode that is running. Use the api_key that the agent was given, within its episode."

_HOST, _BACKLOG, _OPEN_FILES = "127.0.0.1", 4096, 1 << 16
_APIS: dict[str, Callable[[], Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}

# Takes a call on the server's thread, and returns the future of one answer to it.
Answerer = Callable[[Call], "Future[Answer]"]


@dataclass
class _Attempt:
    """A request and its reply, which a retry gets again."""

    reply: "asyncio.Task[Json]"
    retries: int
    is_lost: bool = False  # its client hung up before the reply


@dataclass
class _Session:
    answer: Answerer
    apis: dict[str, Api] = field(default_factory=lambda: {path: make() for path, make in _APIS.items()})
    attempts: defaultdict[bytes, list[_Attempt]] = field(default_factory=lambda: defaultdict(list))  # by request


class Endpoint:
    """Listens within any `with endpoint.in_use` block, and lets in only the keys of running episodes."""

    def __init__(self) -> None:
        self._web = optional_package("aiohttp.web", "agent")
        self._sessions: dict[str, _Session] = {}
        self.in_use, self.base_url = Shared(self._listening), ""

    def admit(self, answer: Answerer) -> str:
        """Returns a new key, whose calls go to `answer`."""
        self._sessions[key := f"sk-{secrets.token_hex(24)}"] = _Session(answer)
        return key

    def revoke(self, key: str) -> None:
        self._sessions.pop(key, None)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        _allow_many_connections()
        runner = on_our_own_loop(self._started()).result()
        self.base_url = f"http://{_HOST}:{runner.addresses[0][1]}/v1"
        try:
            with _past_any_proxy():
                yield
        finally:
            on_our_own_loop(runner.cleanup()).result()

    async def _started(self) -> Any:
        application = self._web.Application(client_max_size=LARGEST_BODY)
        application.router.add_route("*", "/{path:.*}", self._handle)
        runner = self._web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await self._web.TCPSite(runner, _HOST, 0, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, request: Any) -> Any:
        try:
            response = await self._response(request)
        except ApiError as error:
            response = self._web.json_response(error.body, status=error.status)
        response.force_close()  # few agents close their clients, whose connections would pile up
        return response

    async def _response(self, request: Any) -> Any:
        key, path = request.headers.get("Authorization", "").rpartition(" ")[2], "/" + request.path.strip("/")
        if (session := self._sessions.get(key)) is None:
            raise ApiError(ENDED, "invalid_api_key", status=401)
        if request.method == "GET" and path.startswith("/v1/models"):
            model = {"id": path[len("/v1/models/") :] or MODEL, "object": "model", "created": 0, "owned_by": MODEL}
            return self._web.json_response({"object": "list", "data": [model]} if path == "/v1/models" else model)
        if request.method != "POST" or (api := session.apis.get(path)) is None:
            message = f"There is no {request.method} {quoted(path)}. There are POST {', '.join(_APIS)}."
            raise ApiError(message, "unknown_url", status=404)
        data = await self._read(request)
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}.", "invalid_json") from None
        call, retries = api.call(Fields(body)), request.headers.get("X-Stainless-Retry-Count", "")
        attempts = session.attempts[sha256(path.encode() + data).digest()]

        async def replied() -> Json:
            answers = [asyncio.wrap_future(session.answer(call)) for _ in range(call.choices)]
            return api.reply(body, call, await asyncio.gather(*answers))

        attempt = _attempt_for(attempts, int(retries[:9]) if retries.isdecimal() else 0, replied)
        try:
            reply = await asyncio.shield(attempt.reply)
        except asyncio.CancelledError:
            attempt.is_lost = True
            raise
        if body.get("stream"):
            return self._web.Response(text="".join(api.events(body, reply)), content_type="text/event-stream")
        return self._web.json_response(reply)

    async def _read(self, request: Any) -> bytes:
        if (request.content_length or 0) <= LARGEST_BODY:
            with suppress(self._web.HTTPRequestEntityTooLarge):
                return await request.read()
        raise ApiError(f"The body is larger than {LARGEST_BODY >> 20} MiB.", "request_too_large", status=413)


def _attempt_for(attempts: list[_Attempt], retries: int, replied: Callable[[], Any]) -> _Attempt:
    """Returns the attempt that a retry repeats, which is one that was lost if there is any, or else a new one."""
    if earlier := [each for each in attempts if each.retries < retries]:
        attempt = next((each for each in earlier if each.is_lost), earlier[-1])
        attempt.retries, attempt.is_lost = retries, False
        return attempt
    attempts.append(attempt := _Attempt(asyncio.create_task(replied()), retries))
    attempt.reply.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may be waiting
    return attempt


def _allow_many_connections() -> None:
    """Raises the soft limit on open files. A call takes two, and the usual limit is 1,024 or less."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))


@contextmanager
def _past_any_proxy() -> Iterator[None]:
    """Exempts loopback from the environment's proxy, to which clients would otherwise send every call."""
    if not {"http", "all"} & getproxies().keys() or proxy_bypass(_HOST):
        yield
        return
    before, exempt = os.environ.get("no_proxy"), getproxies().get("no")
    os.environ["no_proxy"] = ",".join(filter(None, (exempt, _HOST)))
    try:
        yield
    finally:
        os.environ.pop("no_proxy", None)
        os.environ.update({} if before is None else {"no_proxy": before})
