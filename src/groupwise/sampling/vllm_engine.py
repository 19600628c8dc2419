"""vLLM as an engine. Each turn of each draft is a request of its own, with token ids in and out."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from groupwise.sampling.draft import Draft, Exchange
from groupwise.sampling.settings import SamplingSettings
from groupwise.sampling.vllm_server import ServerError, VllmServer

_POLL_SECONDS = 0.05  # for tools' replies, and for being called off


@dataclass(frozen=True)
class VllmEngine:
    server: VllmServer
    most_tokens: int | None = None  # in one request, so that new weights need not wait for a long completion
    called_off: Event = field(default_factory=Event)

    def __call__(self, groups: Sequence[list[Draft]], settings: SamplingSettings, exchange: Exchange) -> None:
        drafts = [draft for group in groups for draft in group]
        asked: dict[Draft, tuple[Future, int]] = {}
        refused: defaultdict[Draft, list[int]] = defaultdict(list)  # banned tokens that the server has drawn
        try:
            while not self.called_off.is_set():
                exchange(drafts)
                for draft in drafts:
                    if draft.finish_reason is None and draft not in asked:
                        asked[draft] = self.server.complete(self._request(draft, settings, refused[draft]))
                if not asked:
                    return
                wait([reply for reply, _ in asked.values()], _POLL_SECONDS, FIRST_COMPLETED)
                for draft in [draft for draft, (reply, _) in asked.items() if reply.done()]:
                    reply, version = asked.pop(draft)
                    self._take(draft, reply.result(), version, refused[draft])
            raise CancelledError
        finally:
            for reply, _ in asked.values():
                reply.cancel()

    def _request(self, draft: Draft, settings: SamplingSettings, refused: list[int]) -> dict[str, Any]:
        """Every option is given, since the server fills the others from the checkpoint's generation config."""
        written = len(draft.token_ids)
        left_in_turn = settings.max_turn_tokens and settings.max_turn_tokens - (written - draft.turn_start)
        return {
            "prompt": [*draft.prompt.token_ids, *draft.token_ids],
            "max_tokens": min(filter(None, (settings.max_new_tokens - written, left_in_turn, self.most_tokens))),
            "seed": draft.random.getrandbits(62),
            **{name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")},
            "repetition_penalty": settings.repetition_penalty,
            "stop_token_ids": sorted(draft.stop.ids),
            "stop": list(settings.stop_strings),
            "ignore_eos": True,
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
            **({"logit_bias": dict.fromkeys(map(str, refused), -100)} if refused else {}),
        }

    def _take(self, draft: Draft, reply: Any, version: int, refused: list[int]) -> None:
        """Our own rule says where a turn ends. The server is asked again if it stops sooner or draws a banned token."""
        choice = reply["choices"][0]
        if not choice.get("token_ids"):
            raise ServerError(f"The vLLM server at {self.server.url} returned no token ids. Use vLLM 0.28 or later.")
        for token, logp in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
            if token in draft.banned:
                if token in refused:
                    raise ServerError(f"The vLLM server at {self.server.url} keeps drawing {token}, which has no text.")
                return refused.append(token)
            draft.append(token, logp if logp is not None and math.isfinite(logp) else math.nan)
            draft.versions.append(version)
            if draft.finish_reason is not None:
                return
