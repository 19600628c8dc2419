"""The fallback's forward passes for the sampler: the model's own `generate`, on tokens that someone else chooses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from groupwise.policy.policies import Policy
from groupwise.policy.routing import Routers, recorded
from groupwise.policy.vision import model_inputs
from groupwise.types import Images

# From the copies' logits and routes, each copy's next token and whether it has ended.
Choose = Callable[[Tensor, list[bytes]], tuple[list[int], list[bool]]]


def generate(
    policy: Policy, token_ids: Sequence[int], images: Images | None, copies: int, max_steps: int, choose: Choose
) -> None:
    """Continues `copies` of one row, which need no padding. With pictures there must be just one."""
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
    # `generate` fills every unset option from the checkpoint's config, so that has to be out of its sight.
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
