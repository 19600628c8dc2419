"""Follows a guide on a vLLM server, by rejection sampling. Its own grammars do not say which tokens they left.

Where the guide allows few tokens, the server is given them and draws one. Elsewhere it draws freely, and its tokens are
kept up to the first that the guide forbids, which is drawn again without that one. Either way a token has the
probability that it has among the allowed ones.
"""

import math
from typing import Any

import numpy as np

from groupwise.engine.constraints.guide import Guide
from groupwise.engine.vllm.client import ServerError

_MOST_ALLOWED, _MOST_BIASED = 1024, 1024  # vLLM's limits on allowed_token_ids and logit_bias
_TOKENS_AT_A_TIME = 32  # all after a forbidden one are wasted


class GuidedTurn:
    def __init__(self, guide: Guide) -> None:
        self._guide, self._rejected = guide, list[int]()  # at the next place
        self._is_listed = False  # whether the server was told what it may draw there

    def narrowed(self, body: dict[str, Any]) -> dict[str, Any]:
        """Returns the body of the call for the next tokens."""
        bits = self._guide.allowed()[0]
        allowed = np.zeros(0) if bits is None else np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        self._is_listed = 0 < len(allowed) <= _MOST_ALLOWED
        if self._is_listed:
            return body | {"max_tokens": 1, "allowed_token_ids": list(map(int, allowed))}
        if not self._rejected:
            return body | {"max_tokens": min(body["max_tokens"], _TOKENS_AT_A_TIME)}
        bias = body.get("logit_bias", {}) | dict.fromkeys(map(str, self._rejected), -100)
        if len(bias) > _MOST_BIASED:
            raise ServerError("vLLM keeps drawing tokens that a constraint forbids. Set engine to builtin.")
        return body | {"max_tokens": 1, "logit_bias": bias}

    def take(self, token: int, logp: float) -> tuple[float, bytes] | None:
        """Returns a drawn token's log-prob and support, or None if it is forbidden.

        After a free draw, its log-prob among the allowed tokens is not known, and is NaN.
        """
        bits, support = self._guide.allowed()
        if bits is not None and not bits[token // 8] >> token % 8 & 1:
            if self._is_listed or token in self._rejected:
                raise ServerError("vLLM drew a token that it was told not to. Set engine to builtin.")
            self._rejected.append(token)
            return None
        self._guide.advance(token)
        self._rejected = []
        return logp if bits is None or self._is_listed else math.nan, support
