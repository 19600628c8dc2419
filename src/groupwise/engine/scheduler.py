"""The built-in engine's scheduler: batches requests to fit the KV cache, and runs the decode loop.

A group's requests share one row of the batch, a branch, until they draw different tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from groupwise.engine.request import Exchange, Request
from groupwise.engine.sampler import sample_next_tokens
from groupwise.engine.sampling_params import SamplingParams
from groupwise.types import Images

_MAX_REPLY_TOKENS = 512  # of tools' and environments' replies that one step prefills


class Decoding(Protocol):
    """A batch of branches that is being decoded, as `ModelRunner` implements it. It starts with one branch a prompt."""

    logits: Tensor  # (branches, vocabulary)

    @property
    def routes(self) -> list[bytes]:
        """Returns, for each row of `logits`, a hash of its last token's experts. Empty for a dense model."""

    def advance(self, parents: Sequence[int], runs: Sequence[Sequence[int]]) -> None:
        """Runs a decode step, in which new branch i is old branch `parents[i]` followed by the tokens `runs[i]`."""


# Runs the prefill. Takes the prompts, the most branches of each, the most decode steps, and each prompt's images.
Decode = Callable[[Sequence[tuple[int, ...]], Sequence[int], int, Sequence[Images | None]], Decoding]


class _Branch(NamedTuple):
    """Requests whose tokens in the KV cache are the same, and which therefore share a row of the batch."""

    requests: list[Request]
    cached: int  # how many of their tokens after the prompt are in the KV cache


@dataclass(frozen=True)
class TreeEngine:
    """The built-in engine. It decodes groups in waves: batches that each fit the KV cache and run to completion."""

    decoder: Callable[[], AbstractContextManager[Decode]]
    cache_tokens: int
    max_rows: int = 256  # bounds the rows x vocabulary tensors of one step

    def __call__(self, groups: Sequence[list[Request]], settings: SamplingParams, exchange: Exchange) -> None:
        with self.decoder() as decode:
            for wave in self._waves(groups, settings.max_new_tokens):
                self._complete(decode, wave, settings, exchange)

    def _complete(
        self, decode: Decode, wave: list[list[Request]], settings: SamplingParams, exchange: Exchange
    ) -> None:
        """Prefills one wave's prompts, and decodes until all its requests have finished."""
        prompts, images = (
            [requests[0].prompt.token_ids for requests in wave],
            [requests[0].prompt.images for requests in wave],
        )
        decoding = decode(prompts, [len(requests) for requests in wave], settings.max_new_tokens - 1, images)
        branches = computed = [_Branch(requests, 0) for requests in wave]
        while True:
            _draw(computed, decoding, settings)
            exchange([request for branch in branches for request in branch.requests])
            if not (children := _children(branches)):
                return
            decoding.advance([parent for parent, _ in children], [run for _, run in children])
            branches = [
                _Branch(requests, branches[parent].cached + len(run)) for (parent, run), requests in children.items()
            ]
            computed = [branch for branch, (_, run) in zip(branches, children, strict=True) if run]

    def _waves(self, groups: Sequence[list[Request]], max_new_tokens: int) -> Iterator[list[list[Request]]]:
        """Yields as many groups at a time as fit the KV cache at full length. A group that is too large is split."""
        most_rows = min(self.max_rows, max(1, self.cache_tokens // max_new_tokens))
        parts = [
            requests[start : start + most_rows] for requests in groups for start in range(0, len(requests), most_rows)
        ]
        wave: list[list[Request]] = []
        rows = 0
        for requests in sorted(parts, key=lambda requests: len(requests[0].prompt.token_ids)):
            rows += len(requests)
            tokens = (len(wave) + 1) * len(requests[0].prompt.token_ids) + rows * max_new_tokens
            if wave and (rows > most_rows or tokens > self.cache_tokens):
                yield wave
                wave, rows = [], len(requests)
            wave.append(requests)
        if wave:
            yield wave


def _draw(branches: list[_Branch], decoding: Decoding, settings: SamplingParams) -> None:
    """Samples a token for each request whose tokens are all in the KV cache.

    Others are still prefilling a long reply.
    """
    ready = [[request for request in requests if len(request.token_ids) == cached] for requests, cached in branches]
    if rows := [row for row, requests in enumerate(ready) if requests]:
        logits, routes = decoding.logits if len(rows) == len(ready) else decoding.logits[rows], decoding.routes
        sample_next_tokens([ready[row] for row in rows], logits, settings, routes and [routes[row] for row in rows])


def _children(branches: list[_Branch]) -> dict[tuple[int, tuple[int, ...]], list[Request]]:
    """Groups the unfinished requests by parent branch and by the tokens to feed next, which are none if waiting."""
    children: dict[tuple[int, tuple[int, ...]], list[Request]] = {}
    taking_replies = sum(
        len(each.token_ids) - cached > 1 for requests, cached in branches for each in requests if not each.waiting
    )
    longest = max(_MAX_REPLY_TOKENS // max(taking_replies, 1), 1)
    for parent, (requests, cached) in enumerate(branches):
        for request in requests:
            if request.waiting or request.finish_reason is None:
                run = () if request.waiting else tuple(request.token_ids[cached : cached + longest])
                children.setdefault((parent, run), []).append(request)
    return children
