"""The router loss of a mixture of experts, as one more term of a step's loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from groupwise.errors import GroupwiseError
from groupwise.objective.loss import Loss
from groupwise.objective.stats import Stats
from groupwise.policy.backbone import Speedup
from groupwise.policy.policies import Policy, Row, TreePolicy
from groupwise.policy.routing import Load, Routers, balancing_loss


@dataclass(frozen=True)
class RouterLoss:
    policy: Policy
    routers: Routers
    coefficient: float

    @classmethod
    def of(cls, policy: Policy, coefficient: float | None) -> "RouterLoss | None":
        if (routers := Routers.of(policy.model)) is None:
            if coefficient:
                raise GroupwiseError("This model has no router loss, so router_aux_loss_coef has no effect. Remove it.")
            return None
        if coefficient is None:
            coefficient = policy.model.config.get_text_config().router_aux_loss_coef
        if isinstance(policy, TreePolicy):  # compiled layers would pass over the routers' hooks
            policy = replace(policy, speedups=tuple(each for each in policy.speedups if each != Speedup.COMPILE))
        return cls(policy, routers, coefficient) if coefficient else None

    def score(self, rows: Sequence[Row], temperature: float, *, checkpointing: bool) -> tuple[Tensor, Tensor, Load]:
        with self.routers.recording() as logits:
            logps, entropies = self.policy.score(rows, temperature, checkpointing=checkpointing)
        return logps, entropies, self.routers.load(logits, self.policy.copies(rows))

    def added_to(self, loss: Loss, part: Load, step: Sequence[Load]) -> Loss:
        term, stats = balancing_loss(part, step), Stats()
        stats.record_total("aux_loss", term)
        stats.record_total("loss", self.coefficient * term)
        return Loss(loss.loss + self.coefficient * term, loss.stats + stats)
