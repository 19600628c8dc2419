"""The fallback engine: the model's own `generate` runs the forward passes, and we draw the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from groupwise.sampling.draft import Draft, Exchange
from groupwise.sampling.draw import extend
from groupwise.sampling.settings import SamplingSettings


@dataclass(frozen=True)
class GenerateEngine:
    generate: Callable[..., None]  # policy/generating.py, given its policy

    def __call__(self, groups: Sequence[list[Draft]], settings: SamplingSettings, exchange: Exchange) -> None:
        every = [draft for drafts in groups for draft in drafts]
        while drafts := _next_with_one_context(groups):
            self._complete(drafts[:1] if drafts[0].prompt.images else drafts, settings)
            exchange(every)

    def _complete(self, drafts: list[Draft], settings: SamplingSettings) -> None:
        def choose(logits: Tensor, routes: list[bytes]) -> tuple[list[int], list[bool]]:
            if live := [row for row, draft in enumerate(drafts) if draft.finish_reason is None]:
                extend([[drafts[row]] for row in live], logits[live], settings, routes and [routes[r] for r in live])
            return [draft.token_ids[-1] for draft in drafts], [draft.finish_reason is not None for draft in drafts]

        prompt, written = drafts[0].prompt, drafts[0].token_ids
        left = settings.max_new_tokens - len(written)
        self.generate([*prompt.token_ids, *written], prompt.images, len(drafts), left, choose)


def _next_with_one_context(groups: Sequence[list[Draft]]) -> list[Draft]:
    """They need no padding, which recurrent layers would read."""
    for drafts in groups:
        if writing := [draft for draft in drafts if draft.finish_reason is None]:
            return [draft for draft in writing if draft.token_ids == writing[0].token_ids]
    return []
