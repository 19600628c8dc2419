"""TorchRL's `GRPOLoss` with any preset: `from groupwise.compat.torchrl import GRPOLoss`."""

from typing import Any

import torch
from torch import Tensor
from torchrl.objectives.llm import grpo  # type: ignore[import-untyped]

from groupwise.checks import number, one_of, optional
from groupwise.compat._settings import clip_options, clip_range, further_options
from groupwise.compat._torchrl_batch import ScoredBatch
from groupwise.data.masking import STRATEGIES
from groupwise.errors import GroupwiseError
from groupwise.objective.objective import Objective

__all__ = ["GRPOLoss"]

_AGGREGATIONS = {"token_mean": "token_mean", "prompt_mean": "sequence_mean"}


class GRPOLoss(grpo.GRPOLoss):
    """A drop-in for TorchRL's `GRPOLoss` that computes any groupwise preset.

    It takes TorchRL's arguments and keys, and gives its outputs. docs/migrating.md lists where results differ.

    Args:
        preset: the algorithm. The default is the one that TorchRL's own defaults describe.
        clip_epsilon: one number or (low, high). The default is the preset's.
        aggregation: "token_mean" or "prompt_mean". The default is the preset's.
        options: further options of the objective, such as `max_completion_length` or `top_entropy_quantile`.
    """

    clip_epsilon_low: Any  # buffers, which take a float on assignment. None if the preset has no bounds
    clip_epsilon_high: Any

    def __init__(
        self,
        actor_network: Any = None,
        *,
        preset: str = "bnpo",
        clip_epsilon: float | tuple[float, float] | None = None,
        kl_mask_threshold: float | None = None,
        aggregation: str | None = None,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        reduction: str | None = None,
        kl_to_ref_coeff: float | None = None,
        kl_to_inference_coeff: float | None = None,
        device: torch.device | None = None,
        masking_strategy: str = "sft",
        ref_log_prob_padding_side: str = "left",
        ref_log_prob_padding_value: float = 0.0,
        **options: Any,
    ) -> None:
        if aggregation == "none" or reduction not in (None, "mean"):
            raise GroupwiseError("The loss is always reduced to a scalar. Remove reduction and aggregation='none'.")
        coefficient = optional(number(at_least=0))
        super().__init__(
            actor_network,
            kl_mask_threshold=coefficient("kl_mask_threshold", kl_mask_threshold),
            entropy_bonus=entropy_bonus,
            samples_mc_entropy=samples_mc_entropy,
            entropy_coeff=entropy_coeff,
            kl_to_ref_coeff=coefficient("kl_to_ref_coeff", kl_to_ref_coeff),
            kl_to_inference_coeff=coefficient("kl_to_inference_coeff", kl_to_inference_coeff),
            device=device,
            masking_strategy=one_of(STRATEGIES)("masking_strategy", masking_strategy),
            ref_log_prob_padding_side=ref_log_prob_padding_side,
            ref_log_prob_padding_value=ref_log_prob_padding_value,
        )
        self.aggregation = aggregation
        self._preset, self._options = preset, further_options(preset, options, also=["top_entropy_quantile"])
        self.clip_epsilon_low, self.clip_epsilon_high = _sides(preset, clip_epsilon) or (None, None)
        self._objective()

    def forward(self, tensordict: Any) -> grpo.GRPOLossOutput:
        """Runs the actor on a batch, and returns TorchRL's `GRPOLossOutput`: scalar `loss_*` terms and metrics."""
        batch = ScoredBatch(tensordict, self.actor_network, self.tensor_keys.action, self.masking_strategy)
        objective, entropies = self._objective(), None
        if self.entropy_bonus or objective.top_entropy_quantile < 1:
            entropies = self._get_entropy(batch.distribution, batch.mask.shape).squeeze(-1)
        return self._outputs(batch, objective, entropies)

    @torch.compiler.disable  # its checks and metrics read values back from the device
    def _outputs(self, batch: ScoredBatch, objective: Objective, entropies: Tensor | None) -> grpo.GRPOLossOutput:
        keys, logps = self.tensor_keys, batch.logps
        old_logps = batch.per_token(keys.sample_log_prob)
        mask = self._trained(batch, old_logps)
        tokens = {"logps": logps, "mask": mask, "old_logps": old_logps}
        out = objective(**tokens, advantages=batch.per_row_or_token(keys.advantage), entropies=entropies)
        losses = {"loss_objective": out.loss}
        metrics = {"kl_approx": out.metrics["ppo_kl"], "ESS": out.metrics["ESS"]}
        metrics["clip_fraction"] = _share_outside_bounds(objective, tokens)

        def alone(options: dict[str, Any], **inputs: Any) -> Any:
            """Computes one regulariser alone, as TorchRL reports it. With zero advantages it is the whole loss."""
            term = Objective(surrogate="reinforce", aggregation="token_mean", use_bias_correction_kl=False, **options)
            return term(logps=logps, mask=mask, advantages=logps.new_zeros(len(mask)), **inputs)

        if self.entropy_bonus:
            bonus = alone({"entropy_coef": float(self.entropy_coeff)}, entropies=entropies)
            losses["loss_entropy"], metrics["entropy"] = bonus.loss, bonus.metrics["entropy"]
        anchors = {} if self.kl_to_inference_coeff is None else {"inference": (self.kl_to_inference_coeff, old_logps)}
        if self.kl_to_ref_coeff:
            padding = self.ref_log_prob_padding_side, self.ref_log_prob_padding_value
            anchors["ref"] = self.kl_to_ref_coeff, batch.per_token(keys.ref_log_probs, *padding)
        for name, (beta, anchor) in anchors.items():
            penalty = alone({"beta": float(beta)}, ref_logps=anchor)
            losses[f"loss_kl_to_{name}"], metrics[f"kl_to_{name}"] = penalty.loss, penalty.metrics["kl"]
        return self.output_type(**losses, **{name: out.loss.new_tensor(value) for name, value in metrics.items()})

    def _objective(self) -> Objective:
        """Builds the objective. It is rebuilt for each call, since TorchRL's schedulers assign to the attributes."""
        options = dict(self._options)
        if self.clip_epsilon_low is not None:
            sides = float(self.clip_epsilon_low), float(self.clip_epsilon_high)
            options |= clip_options(self._preset, "clip_epsilon", *sides)
        if self.aggregation is not None:
            options["aggregation"] = _AGGREGATIONS[one_of(_AGGREGATIONS)("aggregation", self.aggregation)]
        objective = Objective.preset(self._preset, **options)
        if objective.aggregation == "constant" and objective.max_completion_length is None:
            raise GroupwiseError(f"{self._preset} divides by a constant length. Pass max_completion_length=...")
        return objective

    def _trained(self, batch: ScoredBatch, old_logps: Tensor) -> Tensor:
        mask = batch.mask & old_logps.isfinite()  # TorchRL marks a token that was not sampled with NaN
        for key in self._loss_mask_keys():
            if batch.has(key):
                mask = mask & batch.per_row_or_token(key).bool().view(len(mask), -1)
        if self.kl_mask_threshold:
            mask = mask & ~((batch.logps.detach() - old_logps).square() / 2 > self.kl_mask_threshold)
        return mask


def _sides(preset: str, clip_epsilon: Any) -> tuple[float, float] | None:
    if clip_epsilon is None:
        return clip_range(Objective.preset(preset))
    sides = clip_epsilon if isinstance(clip_epsilon, tuple | list) else [clip_epsilon] * 2
    if len(sides) != 2:
        raise GroupwiseError(f"clip_epsilon is one number, or a pair (low, high), not {clip_epsilon!r}.")
    return clip_range(Objective.preset(preset, **clip_options(preset, "clip_epsilon", *sides)))


@torch.no_grad()
def _share_outside_bounds(objective: Objective, tokens: dict[str, Any]) -> float:
    """Returns the share of tokens whose ratio is outside the clip range, whatever the sign of their advantage."""
    if (sides := clip_range(objective)) is None:
        return 0.0
    clip = Objective(
        surrogate="gmpo" if objective.surrogate == "gmpo" else "ppo",
        importance_sampling_level=objective.importance_sampling_level,
        epsilon=sides[0],
        epsilon_high=sides[1],
    )
    ones = tokens["logps"].new_ones(len(tokens["mask"]))
    return sum(clip(**tokens, advantages=signs).metrics["pg_clipfrac"] for signs in (ones, -ones))
