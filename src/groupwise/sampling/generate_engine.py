"""The fallback engine: the model's own `generate` runs the forward passes, and we draw the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from groupwise.sampling.draft import Draft, Exchange
from groupwise.sampling.draw import extend
from groupwise.sampling.settings import SamplingSettings


@dataclass(frozen=True)
class GenerateEngine:
    model: PreTrainedModel
    bf16: bool = False

    def __call__(self, groups: Sequence[list[Draft]], settings: SamplingSettings, exchange: Exchange) -> None:
        # `generate` fills every unset option from the checkpoint's config, so that has to be out of its sight.
        shipped = self.model.generation_config
        self.model.eval().generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
        try:
            with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bf16):
                every = [draft for drafts in groups for draft in drafts]
                while drafts := _next_with_one_context(groups):
                    self._complete(drafts, settings)
                    exchange(every)
        finally:
            self.model.generation_config = shipped

    def _complete(self, drafts: list[Draft], settings: SamplingSettings) -> None:
        def force_our_tokens(_token_ids: Tensor, logits: Tensor) -> Tensor:
            live = [row for row, draft in enumerate(drafts) if draft.finish_reason is None]
            if live:
                extend([[drafts[row]] for row in live], logits[live], settings)
            tokens = torch.tensor([draft.token_ids[-1:] for draft in drafts], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, tokens, 1.0)

        def finished(token_ids: Tensor, _logits: Tensor, **_: object) -> Tensor:
            return torch.tensor([draft.finish_reason is not None for draft in drafts], device=token_ids.device)

        prompts = torch.tensor(
            [[*draft.prompt.token_ids, *draft.token_ids] for draft in drafts], device=self.model.device
        )
        self.model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=settings.max_new_tokens - len(drafts[0].token_ids),
            logits_processor=[force_our_tokens],
            stopping_criteria=[finished],
        )


def _next_with_one_context(groups: Sequence[list[Draft]]) -> list[Draft]:
    """They need no padding, which recurrent layers would read."""
    for drafts in groups:
        if writing := [draft for draft in drafts if draft.finish_reason is None]:
            return [draft for draft in writing if draft.token_ids == writing[0].token_ids]
    return []
