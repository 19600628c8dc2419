"""Surrogates: each maps a record of tokens to a per-token loss. Masking, weights and reduction happen elsewhere."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from groupwise.checks import number, optional
from groupwise.errors import GroupwiseError
from groupwise.objective.arithmetic import at_least, at_most, capped_exp, row_mean
from groupwise.objective.plugins import Plugin, register
from groupwise.objective.stats import Stats


@dataclass(frozen=True, slots=True)
class Tokens:
    """What a surrogate sees. Every tensor is (B, T), and finite even where `mask` is clear."""

    log_ratio: Tensor  # at the objective's level
    logps: Tensor
    old_logps: Tensor
    advantages: Tensor
    mask: Tensor
    _kept: Tensor  # valid, and past the entropy filter
    _weight: Tensor  # the sampler weight, pooled as the level pools the ratio
    _stats: Stats

    @property
    def ratio(self) -> Tensor:
        return capped_exp(self.log_ratio)


@dataclass(frozen=True)
class Surrogate(Plugin):
    check_together: Callable[[Mapping[str, Any]], None] | None = None
    has_ratio: bool = True
    applies_entropy_filter: bool = False  # so it is not a factor on the result
    applies_sampler_weight: bool = False


def ppo(
    tokens: Tokens, *, epsilon: float = 0.2, epsilon_high: float | None = None, delta: float | None = None
) -> Tensor:
    """-A min(rho, 1 + epsilon_high) for A >= 0, else -A min(max(rho, 1 - epsilon), delta).

    Schulman et al. 2017. `delta` is both TRL's two-sided clip and verl's dual clip.
    """
    low, high = 1 - epsilon, 1 + _upper(epsilon, epsilon_high)
    cap = math.inf if delta is None else delta
    ratio, advantages = tokens.ratio, tokens.advantages
    _record_clipping(tokens, below=ratio < low, above=ratio > high)
    tokens._stats.record_mean("pg_clipfrac_lower", (advantages < 0) & (ratio > cap), tokens.mask)
    return -advantages * torch.where(advantages >= 0, at_most(ratio, high), at_most(at_least(ratio, low), cap))


def cispo(tokens: Tokens, *, cispo_weight_min: float = 0.0, cispo_weight_max: float = 5.0) -> Tensor:
    """-A p sg(clamp(rho, w_min, w_max)): the weight is clipped, and every token keeps its gradient (MiniMax-M1)."""
    ratio = tokens.ratio.detach()
    tokens._stats.record_mean("cispo_clip_ratio", (tokens.advantages > 0) & (ratio > cispo_weight_max), tokens.mask)
    return -tokens.advantages * tokens.logps * ratio.clamp(cispo_weight_min, cispo_weight_max)


def sapo(tokens: Tokens, *, sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05) -> Tensor:
    """-A (4 / tau) sigmoid(tau (rho - 1)): a soft gate in place of the clip."""
    tau = _by_sign(tokens, sapo_temperature_pos, sapo_temperature_neg)
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1))


def vespo(
    tokens: Tokens,
    *,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> Tensor:
    """-A p sg(W^k exp(lambda (1 - W))), where W is the ratio times the sampler weight."""
    k, decay = _by_sign(tokens, vespo_k_pos, vespo_k_neg), _by_sign(tokens, vespo_lambda_pos, vespo_lambda_neg)
    weight = tokens.ratio.detach() * tokens._weight
    # One exponential, since W^k alone overflows float32 where the product is 0.
    kernel = capped_exp(torch.xlogy(k, weight) + decay * (1 - weight))
    tokens._stats.record_mean("vespo/phi_seq_mean", row_mean(kernel, tokens.mask), tokens.mask.any(1, keepdim=True))
    return -tokens.advantages * tokens.logps * kernel


def gmpo(tokens: Tokens, *, epsilon: float = 0.4, epsilon_high: float | None = None) -> Tensor:
    """-A exp(mean of the row's log-ratios, each clipped on the side that A pushes it). Bounds are in log space."""
    high, log_ratio, advantages = _upper(epsilon, epsilon_high), tokens.log_ratio, tokens.advantages
    _record_clipping(tokens, below=log_ratio < -epsilon, above=log_ratio > high)
    clipped = torch.where(advantages > 0, at_most(log_ratio, high), at_least(log_ratio, -epsilon))
    return -advantages * capped_exp(row_mean(torch.where(advantages == 0, 0, clipped), tokens._kept))


def importance_sampling(tokens: Tokens) -> Tensor:
    """-A rho, unclipped."""
    return -tokens.advantages * tokens.ratio


def reinforce(tokens: Tokens) -> Tensor:
    """-A p (Williams 1992)."""
    return -tokens.advantages * tokens.logps


def _upper(epsilon: float, epsilon_high: float | None) -> float:
    return epsilon if epsilon_high is None else epsilon_high


def _by_sign(tokens: Tokens, positive: float, negative: float) -> Tensor:
    return torch.full_like(tokens.advantages, positive).masked_fill(tokens.advantages < 0, negative)


def _record_clipping(tokens: Tokens, *, below: Tensor, above: Tensor) -> None:
    stats, mask, live = tokens._stats, tokens.mask, tokens.mask.any(1, keepdim=True)
    low, high = below & (tokens.advantages < 0), above & (tokens.advantages > 0)
    stats.record_mean("clip_ratio/low_mean", low, mask)
    stats.record_mean("clip_ratio/high_mean", high, mask)
    stats.record_mean("clip_ratio/region_mean", low | high, mask)
    stats.record_mean("pg_clipfrac", low | high, mask)
    stats.record_min("clip_ratio/low_min", row_mean(low.to(tokens.logps.dtype), mask), live)
    stats.record_max("clip_ratio/high_max", row_mean(high.to(tokens.logps.dtype), mask), live)


def _check_delta(parameters: Mapping[str, Any]) -> None:
    high = 1 + _upper(parameters["epsilon"], parameters["epsilon_high"])
    if parameters["delta"] is not None and parameters["delta"] <= high:
        raise GroupwiseError(f"delta must be above 1 + epsilon_high = {high:g}, not {parameters['delta']:g}.")


def _check_cispo_bounds(parameters: Mapping[str, Any]) -> None:
    if parameters["cispo_weight_min"] > parameters["cispo_weight_max"]:
        raise GroupwiseError("cispo_weight_min must not be above cispo_weight_max.")


_NOT_NEGATIVE, _POSITIVE = number(at_least=0), number(above=0)
_BOUNDS = {"epsilon": _NOT_NEGATIVE, "epsilon_high": optional(_NOT_NEGATIVE)}

SURROGATES: dict[str, Surrogate] = {
    "ppo": Surrogate(ppo, _BOUNDS | {"delta": optional(_POSITIVE)}, built_in=True, check_together=_check_delta),
    "cispo": Surrogate(
        cispo,
        {"cispo_weight_min": _NOT_NEGATIVE, "cispo_weight_max": _POSITIVE},
        built_in=True,
        check_together=_check_cispo_bounds,
    ),
    "sapo": Surrogate(sapo, dict.fromkeys(Plugin(sapo).defaults, _POSITIVE), built_in=True),
    "vespo": Surrogate(
        vespo, dict.fromkeys(Plugin(vespo).defaults, _NOT_NEGATIVE), built_in=True, applies_sampler_weight=True
    ),
    "gmpo": Surrogate(gmpo, _BOUNDS, built_in=True, applies_entropy_filter=True),
    "importance_sampling": Surrogate(importance_sampling, built_in=True),
    "reinforce": Surrogate(reinforce, built_in=True, has_ratio=False),
}

FunctionT = TypeVar("FunctionT", bound=Callable[..., Tensor])


def register_surrogate(name: str) -> Callable[[FunctionT], FunctionT]:
    """Decorator: make `function(tokens, **parameters) -> (B, T) loss` available as `Objective(surrogate=name)`.

    `tokens` has `log_ratio`, `ratio`, `logps`, `old_logps`, `advantages` and `mask`, each (B, T). The function's
    further parameters need defaults, and become options of the objective.
    """

    def decorate(function: FunctionT) -> FunctionT:
        register(SURROGATES, name, Surrogate(function))
        return function

    return decorate
