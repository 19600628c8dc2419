"""Samples on a vLLM server, with token ids in and out. Each turn of a `Request` takes one or more HTTP calls."""

import math
from base64 import b64decode
from collections import defaultdict, deque
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from io import BytesIO
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

import numpy as np

from groupwise.calling import PROGRESS
from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.vllm.client import MAX_IN_FLIGHT, ServerError, VllmClient
from groupwise.engine.vllm.guided import GuidedTurn
from groupwise.errors import GroupwiseError, quoted
from groupwise.types import Support

NO_PICTURES = "Pictures are not sent to vLLM. Set engine to builtin, or train on rows without pictures."

_POLL_SECONDS = 0.05  # between checks for tools' replies and for cancellation
# vLLM refuses more than these. The rest only cost wasted tokens, since our own stop rule has the last word.
_MOST_STOP_STRINGS, _MOST_STOP_TOKEN_IDS = 4, 128
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 2  # it silently raises a lower one, and refuses a higher one


def check_sampling(settings: SamplingParams) -> None:
    """Refuses settings that vLLM cannot sample with."""
    if settings.constraint is not None or settings.thinking_budget is not None:
        check_guided(settings)
    if settings.temperature and not _LOWEST_TEMPERATURE <= settings.temperature <= _HIGHEST_TEMPERATURE:
        raise GroupwiseError(
            f"vLLM samples at a temperature from {_LOWEST_TEMPERATURE} to {_HIGHEST_TEMPERATURE}, not "
            f"{settings.temperature:g}. Change it, or set engine to builtin."
        )


def check_guided(settings: SamplingParams) -> None:
    """Refuses filters beside a guide. vLLM would apply them before the guide's choice of tokens, and not after it."""
    if settings.has_filters:
        raise GroupwiseError(
            "With top_k, top_p or min_p, vLLM cannot follow a constraint, a thinking budget or a forced tool call "
            "exactly. Remove those filters, or set engine to builtin."
        )


class VllmEngine:
    """An engine that generates on a vLLM server. It raises `CancelledError` once `cancelled` is set.

    `most_tokens` limits one HTTP call, so that new weights need not wait for a long completion. `with_routes` asks for
    the experts that each token chose.
    """

    def __init__(
        self,
        server: VllmClient,
        settings: SamplingParams,
        most_tokens: int | None = None,
        cancelled: Event | None = None,
        *,
        with_routes: bool = False,
    ) -> None:
        check_sampling(settings)
        self.server, self._settings, self._most_tokens, self._cancelled = server, settings, most_tokens, cancelled
        self._with_routes = with_routes
        self._unsent: deque[Request] = deque()
        self._in_flight: dict[Request, tuple[Future, int]] = {}
        self._answered: SimpleQueue[Request] = SimpleQueue()
        self._guided: dict[Request, GuidedTurn] = {}
        self._refused: defaultdict[Request, list[int]] = defaultdict(list)  # banned tokens that the server has drawn

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._in_flight)

    def add(self, request: Request) -> None:
        if request.prompt.images:
            raise GroupwiseError(NO_PICTURES)
        if guide := request.guide():
            self._guided[request] = GuidedTurn(guide)
        self._unsent.append(request)

    def step(self) -> list[Request]:
        if self._cancelled is not None and self._cancelled.is_set():
            raise CancelledError
        while self._unsent and len(self._in_flight) < MAX_IN_FLIGHT:
            self._send(self._unsent.popleft())
        ended, seconds = [], _POLL_SECONDS
        with suppress(Empty):
            while request := self._answered.get(timeout=seconds):
                (reply, version), seconds = self._in_flight.pop(request), 0
                self._append_reply(request, reply.result(), version, self._refused[request])
                if request.finish_reason is None:
                    self._unsent.appendleft(request)
                else:
                    ended.append(request)
                    self._guided.pop(request, None)
        return ended

    def close(self) -> None:
        for reply, _ in self._in_flight.values():
            reply.cancel()

    def _send(self, request: Request) -> None:
        body = self._completion_body(request, self._settings, self._refused[request])
        if guided := self._guided.get(request):
            body = guided.narrowed(body)
        self._in_flight[request] = reply, _ = self.server.complete(body)
        reply.add_done_callback(lambda _: self._answered.put(request))

    def _completion_body(self, request: Request, settings: SamplingParams, refused: list[int]) -> dict[str, Any]:
        """Builds the body of the /v1/completions call that continues `request`.

        Every option is given, since the server fills missing ones from the checkpoint's generation config.
        """
        left = request.stop.tokens_left(len(request.token_ids), request.turn_start)
        prompt = [*request.prompt.token_ids, *request.token_ids]
        return {
            "prompt": prompt,
            "max_tokens": min(left, self._most_tokens or left),
            "seed": request.random.getrandbits(62),
            **{name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")},
            "repetition_penalty": settings.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": sorted(request.stop.ids)[:_MOST_STOP_TOKEN_IDS],
            "stop": list(request.stop.strings[:_MOST_STOP_STRINGS]),
            "ignore_eos": True,
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            **({"routed_experts_prompt_start": len(prompt) - 1} if self._with_routes else {}),
            **({"logit_bias": dict.fromkeys(map(str, refused), -100)} if refused else {}),
        }

    def _append_reply(self, request: Request, reply: Any, version: int, refused: list[int]) -> None:
        """Appends a reply's tokens to `request`, until our own stop rule ends the turn.

        If the server stops sooner or draws a token that it may not, the request stays unfinished and is sent again.
        """
        try:
            choice = reply["choices"][0]
            drawn = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
        except (LookupError, TypeError, ValueError):
            drawn = []
        if not drawn:
            raise ServerError(
                f"{self.server} returned no token ids with their log-probs. Use vLLM 0.28 or "
                f"later. It answered {quoted(reply)}."
            )
        PROGRESS.tick()
        routes = self._routes(choice, len(drawn)) if self._with_routes else []
        supports = list[Support]([self._settings.filters]) * self._settings.corrects_filters
        for place, (token, logp) in enumerate(drawn):
            if token in request.banned:
                if token in refused:
                    raise ServerError(f"{self.server} keeps drawing {token}, which has no text.")
                return refused.append(token)
            known = logp if logp is not None and math.isfinite(logp) else math.nan
            if guided := self._guided.get(request):
                if (taken := guided.take(token, known)) is None:
                    return
                known, supports = taken[0], [taken[1]]
            request.extend([token], [known], routes[place : place + 1], version, supports)
            if request.finish_reason is not None:
                return

    def _routes(self, choice: dict[str, Any], tokens: int) -> list[bytes]:
        """Returns the experts that were chosen in drawing each token. The reply has them as (tokens, layers, top k)."""
        try:
            experts = np.load(BytesIO(b64decode(choice["routed_experts"])))
        except (LookupError, TypeError, ValueError, EOFError):
            experts = np.zeros(0)
        if experts.ndim != 3 or len(experts) < tokens:
            raise ServerError(f"{self.server} returned no experts for some tokens. Set replay_routing to False.")
        return [each.tobytes() for each in experts[-tokens:].astype(np.int16)]
