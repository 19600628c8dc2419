"""The built-in engine. Members of a group share one row of the batch until they draw different tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from groupwise.sampling.draft import Draft
from groupwise.sampling.draw import extend
from groupwise.sampling.settings import SamplingSettings

_MAX_ROWS = 256  # bounds the rows x vocabulary tensors of one step


class Decoding(Protocol):
    """A model part-way through some branches. It starts with one branch for each prompt."""

    logits: Tensor  # (branches, vocabulary)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None: ...


# From prompts, the most branches of each, and the most steps.
Decode = Callable[[Sequence[tuple[int, ...]], Sequence[int], int], Decoding]


@dataclass(frozen=True)
class TreeEngine:
    decoder: Callable[[], AbstractContextManager[Decode]]
    cache_tokens: int

    def __call__(self, groups: Sequence[list[Draft]], settings: SamplingSettings) -> None:
        with self.decoder() as decode:
            for wave in self._waves(groups, settings.max_new_tokens):
                self._complete(decode, wave, settings)

    def _complete(self, decode: Decode, branches: list[list[Draft]], settings: SamplingSettings) -> None:
        prompts = [drafts[0].prompt.token_ids for drafts in branches]
        decoding = decode(prompts, [len(drafts) for drafts in branches], settings.max_new_tokens - 1)
        while True:
            extend(branches, decoding.logits, settings)
            children: dict[tuple[int, int], list[Draft]] = {}
            for parent, drafts in enumerate(branches):
                for draft in drafts:
                    if draft.finish_reason is None:
                        children.setdefault((parent, draft.token_ids[-1]), []).append(draft)
            if not children:
                return
            decoding.advance([parent for parent, _ in children], [token for _, token in children])
            branches = list(children.values())

    def _waves(self, groups: Sequence[list[Draft]], max_new_tokens: int) -> Iterator[list[list[Draft]]]:
        """As many groups at a time as fit the cache at full length. A group that is too large comes in parts."""
        most_rows = min(_MAX_ROWS, max(1, self.cache_tokens // max_new_tokens))
        parts = [drafts[start : start + most_rows] for drafts in groups for start in range(0, len(drafts), most_rows)]
        wave: list[list[Draft]] = []
        rows = 0
        for drafts in sorted(parts, key=lambda drafts: len(drafts[0].prompt.token_ids)):
            rows += len(drafts)
            tokens = (len(wave) + 1) * len(drafts[0].prompt.token_ids) + rows * max_new_tokens
            if wave and (rows > most_rows or tokens > self.cache_tokens):
                yield wave
                wave, rows = [], len(drafts)
            wave.append(drafts)
        if wave:
            yield wave
