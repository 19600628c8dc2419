"""The fallback engine, for models that cannot use the prefix tree.

transformers' `generate` runs the forward passes and keeps the KV cache, while our sampler draws the tokens.
`GenerateEngine` batches the requests, and `generate` here makes one such call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig

from groupwise.engine.request import Exchange, Request
from groupwise.engine.sampler import sample_next_tokens
from groupwise.engine.sampling_params import SamplingParams
from groupwise.model.moe import Routers, recorded
from groupwise.model.policy import Policy
from groupwise.model.vision import model_inputs
from groupwise.types import Images

# Takes the copies' logits and expert routes. Returns each copy's next token, and whether it has finished.
Choose = Callable[[Tensor, list[bytes]], tuple[list[int], list[bool]]]


@dataclass(frozen=True)
class GenerateEngine:
    """An engine that calls `generate` on one batch of requests with identical tokens at a time."""

    generate: Callable[..., None]  # `generate` below, given its policy

    def __call__(self, groups: Sequence[list[Request]], settings: SamplingParams, exchange: Exchange) -> None:
        every = [request for requests in groups for request in requests]
        while requests := _next_with_one_context(groups):
            self._complete(requests[:1] if requests[0].prompt.images else requests, settings)
            exchange(every)

    def _complete(self, requests: list[Request], settings: SamplingParams) -> None:
        def choose(logits: Tensor, routes: list[bytes]) -> tuple[list[int], list[bool]]:
            if live := [row for row, request in enumerate(requests) if request.finish_reason is None]:
                sample_next_tokens(
                    [[requests[row]] for row in live], logits[live], settings, routes and [routes[r] for r in live]
                )
            return [request.token_ids[-1] for request in requests], [
                request.finish_reason is not None for request in requests
            ]

        prompt, written = requests[0].prompt, requests[0].token_ids
        left = settings.max_new_tokens - len(written)
        self.generate([*prompt.token_ids, *written], prompt.images, len(requests), left, choose)


def _next_with_one_context(groups: Sequence[list[Request]]) -> list[Request]:
    """Returns the next unfinished requests of one group whose tokens are identical.

    They need no padding, which recurrent layers would read.
    """
    for requests in groups:
        if writing := [request for request in requests if request.finish_reason is None]:
            return [request for request in writing if request.token_ids == writing[0].token_ids]
    return []


def generate(
    policy: Policy, token_ids: Sequence[int], images: Images | None, copies: int, max_steps: int, choose: Choose
) -> None:
    """Generates from `copies` copies of one row with `model.generate`, letting `choose` pick each token.

    Copies need no padding. With images, `copies` must be 1.
    """
    model, routers, ended = policy.model.eval(), Routers.of(policy.model), [False] * copies

    def force_chosen_tokens(_token_ids: Tensor, logits: Tensor) -> Tensor:
        routes = []
        if routers is not None:
            last = torch.arange(len(routed[0]), device=logits.device).view(copies, -1)[:, -1]
            routes = [row.tobytes() for row in routers.routes(routed, last).cpu().numpy()]
            routed.clear()
        tokens, ended[:] = choose(logits, routes)
        return torch.zeros_like(logits).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 1.0)

    rows = torch.tensor([token_ids] * copies, device=model.device)
    inputs = {"input_ids": rows, "attention_mask": torch.ones_like(rows)}
    # `generate` fills every unset option from the checkpoint's config, so that is swapped out for the call.
    shipped, model.generation_config = model.generation_config, GenerationConfig(do_sample=False, pad_token_id=0)
    try:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=policy.bf16), recorded(routers) as routed:
            model.generate(
                **(model_inputs(model, images, token_ids) if images else inputs),
                max_new_tokens=max_steps,
                logits_processor=[force_chosen_tokens],
                stopping_criteria=[lambda *_, **__: torch.tensor(ended, device=model.device)],
            )
    finally:
        model.generation_config = shipped
