"""How a mixture of experts spreads tokens over its experts, and the loss that evens that out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from groupwise.model.vision import text_model


class Load(NamedTuple):
    """Sums over routers and tokens. A token that several rows share counts once for each."""

    picks: Tensor  # (experts,)
    probabilities: Tensor  # (experts,), with a gradient
    routed: int


@dataclass(frozen=True)
class Routers:
    modules: list[nn.Module]
    logits_index: int  # in a module's output
    top_k: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Routers | None":
        """Those that transformers itself records. None unless the architecture has a router loss."""
        config, recorder = model.config.get_text_config(), text_model(model).can_record_outputs.get("router_logits")
        if not all(hasattr(config, name) for name in ("router_aux_loss_coef", "num_experts_per_tok")):
            return None
        kind, place = getattr(recorder, "target_class", None) or (), getattr(recorder, "layer_name", None) or ""
        modules = [module for name, module in model.named_modules() if isinstance(module, kind) and place in name]
        return cls(modules, recorder.index, config.num_experts_per_tok) if modules else None

    def routes(self, logits: Sequence[Tensor], tokens: Tensor) -> Tensor:
        """(tokens, routers): a 15-bit hash of each set of experts, which is enough to count the sets that differ."""
        experts = torch.stack([each[tokens] for each in logits], 1).float().topk(self.top_k).indices + 1
        return ((experts * 7919 % 32749) ** 3 % 32749).sum(-1).remainder(32749).short()

    def load(self, logits: Sequence[Tensor], copies: Tensor) -> Load:
        """`copies` is the number of rows that each computed token stands for."""
        stacked = torch.stack(list(logits))
        probabilities = stacked.to(torch.promote_types(stacked.dtype, torch.float32)).softmax(-1)
        picked = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(self.top_k).indices, 1)
        weights = copies.to(probabilities)[:, None]
        picks, chances = ((values * weights).sum((0, 1)).cpu().double() for values in (picked, probabilities))
        return Load(picks, chances, len(logits) * int(copies.sum()))


@contextmanager
def recorded(routers: Routers | None) -> Iterator[list[Tensor]]:
    """Collects each router's logits, (tokens, experts), as it runs."""
    logits: list[Tensor] = []

    def record(index: int, _module: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        logits.append((output[index] if isinstance(output, tuple) else output).flatten(0, -2))

    with ExitStack() as hooks:
        if routers is not None:
            for module in routers.modules:
                hooks.enter_context(module.register_forward_hook(partial(record, routers.logits_index)))
        yield logits


def balancing_loss(part: Load, step: Sequence[Load]) -> Tensor:
    """The part's term of E sum_j F_j P_j (Fedus et al. 2021), where F and P are means over the whole step."""
    picks, routed = torch.stack([each.picks for each in step]).sum(0), sum(each.routed for each in step)
    return len(picks) * (picks * part.probabilities).sum() / routed**2
