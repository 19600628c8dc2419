"""vLLM as an engine. Each turn of each request is a request of its own, with token ids in and out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from groupwise.engine.request import Exchange, Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.vllm.client import ServerError, VllmServer

_POLL_SECONDS = 0.05  # for tools' replies, and for being called off


@dataclass(frozen=True)
class VllmEngine:
    server: VllmServer
    most_tokens: int | None = None  # in one request, so that new weights need not wait for a long completion
    called_off: Event = field(default_factory=Event)

    def __call__(self, groups: Sequence[list[Request]], settings: SamplingParams, exchange: Exchange) -> None:
        requests = [request for group in groups for request in group]
        asked: dict[Request, tuple[Future, int]] = {}
        refused: defaultdict[Request, list[int]] = defaultdict(list)  # banned tokens that the server has drawn
        try:
            while not self.called_off.is_set():
                exchange(requests)
                for request in requests:
                    if request.finish_reason is None and request not in asked:
                        asked[request] = self.server.complete(self._request(request, settings, refused[request]))
                if not asked:
                    return
                wait([reply for reply, _ in asked.values()], _POLL_SECONDS, FIRST_COMPLETED)
                for request in [request for request, (reply, _) in asked.items() if reply.done()]:
                    reply, version = asked.pop(request)
                    self._take(request, reply.result(), version, refused[request])
            raise CancelledError
        finally:
            for reply, _ in asked.values():
                reply.cancel()

    def _request(self, request: Request, settings: SamplingParams, refused: list[int]) -> dict[str, Any]:
        """Every option is given, since the server fills the others from the checkpoint's generation config."""
        written = len(request.token_ids)
        left_in_turn = settings.max_turn_tokens and settings.max_turn_tokens - (written - request.turn_start)
        return {
            "prompt": [*request.prompt.token_ids, *request.token_ids],
            "max_tokens": min(filter(None, (settings.max_new_tokens - written, left_in_turn, self.most_tokens))),
            "seed": request.random.getrandbits(62),
            **{name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")},
            "repetition_penalty": settings.repetition_penalty,
            "stop_token_ids": sorted(request.stop.ids),
            "stop": list(settings.stop_strings),
            "ignore_eos": True,
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            **({"logit_bias": dict.fromkeys(map(str, refused), -100)} if refused else {}),
        }

    def _take(self, request: Request, reply: Any, version: int, refused: list[int]) -> None:
        """Our own rule says where a turn ends. The server is asked again if it stops sooner or draws a banned token."""
        choice = reply["choices"][0]
        if not choice.get("token_ids"):
            raise ServerError(f"The vLLM server at {self.server.url} returned no token ids. Use vLLM 0.28 or later.")
        for token, logp in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
            if token in request.banned:
                if token in refused:
                    raise ServerError(f"The vLLM server at {self.server.url} keeps drawing {token}, which has no text.")
                return refused.append(token)
            request.append(token, logp if logp is not None and math.isfinite(logp) else math.nan)
            request.versions.append(version)
            if request.finish_reason is not None:
                return
