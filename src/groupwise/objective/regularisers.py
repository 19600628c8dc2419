"""The KL penalty, and the controller of the entropy bonus."""

import math
from dataclasses import dataclass

from torch import Tensor

from groupwise.objective.arithmetic import MAX_EXPONENT, at_most
from groupwise.objective.options import LossOptions
from groupwise.objective.stats import Stats

KEPT_ENTROPY = "_kept_entropy"


def kl_penalty(logps: Tensor, ref_logps: Tensor, token_ratio: Tensor, options: LossOptions) -> Tensor:
    """Returns the per-token estimate of KL(policy || reference) (Schulman 2020).

    With x = ref_logps - logps: k1 = -x, k2 = x^2 / 2, k3 = exp(x) - x - 1.

    The bias correction gives each estimator the expected gradient of that KL. It uses the token ratio at every level,
    because a sequence ratio biases it even on-policy.
    """
    gap = ref_logps - logps
    if options.kl_estimator == "k1":
        estimate = -gap
    elif options.kl_estimator == "k2":
        estimate, token_ratio = gap.square() / 2, token_ratio.detach()
    else:
        estimate = at_most(gap, MAX_EXPONENT).expm1() - gap
    return token_ratio * estimate if options.use_bias_correction_kl else estimate


@dataclass
class EntropyController:
    """The state of the adaptive entropy bonus (Skywork-OR1).

    The bonus grows while entropy is at or below its target, and is switched off above it.
    """

    options: LossOptions
    coefficient: float
    last_entropy: float = math.inf

    @property
    def alpha(self) -> float:
        """Returns the weight of the entropy bonus for the coming step."""
        if self.options.use_adaptive_entropy and self.last_entropy > self.options.entropy_target:
            return 0.0
        return self.coefficient

    def update(self, stats: Stats) -> None:
        """Adapts the coefficient. Call it once after each optimizer step, with the sum of its micro-batches' stats."""
        options = self.options
        if not options.use_adaptive_entropy:
            return
        self.last_entropy = stats.value(KEPT_ENTROPY)
        if self.last_entropy <= options.entropy_target:
            self.coefficient = min(self.coefficient + options.entropy_coef_delta, options.entropy_coef_max)
        else:
            self.coefficient = max(self.coefficient - options.entropy_coef_delta, options.entropy_coef_min)
