"""Every preset as a policy loss of Trinity-RFT: `policy_loss_fn: groupwise.compat.trinity.GSPOLossFn`.

Importing this module also registers each by name, as in `groupwise_gspo`.
"""

from typing import Any

import torch
from torch import Tensor
from trinity.algorithm.policy_loss_fn import POLICY_LOSS_FN, PolicyLossFn

from groupwise.compat._settings import aggregation, clip_options, clip_range, further_options
from groupwise.errors import GroupwiseError
from groupwise.objective.objective import Objective

__all__ = [
    "BNPOLossFn",
    "CISPOLossFn",
    "DAPOLossFn",
    "DrGRPOLossFn",
    "GMPOLossFn",
    "GRPOLossFn",
    "GSPOLossFn",
    "GSPOTokenLossFn",
    "LUSPOLossFn",
    "RLOOLossFn",
    "SAPOLossFn",
    "VESPOLossFn",
]

_METRICS = ("pg_loss", "pg_clipfrac", "ppo_kl", "ppo_kl_seq", "cispo_clip_ratio", "vespo/phi_seq_mean")
_OUR_NAMES = {"clip_ratio_c": "delta", "tau_pos": "sapo_temperature_pos", "tau_neg": "sapo_temperature_neg"}


def _loss_fn(name: str, preset: str) -> Any:
    """Creates and registers the `PolicyLossFn` class of a preset.

    Each needs its own, since Trinity-RFT reads `default_args` from the class and `__call__` from the class's own body.
    """

    class LossFn(PolicyLossFn):
        def __init__(
            self,
            backend: str = "verl",
            clip_range: float | None = None,
            clip_range_low: float | None = None,
            clip_range_high: float | None = None,
            loss_agg_mode: str | None = None,
            **options: Any,
        ) -> None:
            """Takes the keys of `policy_loss_fn_args`.

            `clip_range` stands in for whichever of `clip_range_low` and `clip_range_high` is unset. `loss_agg_mode`
            defaults to the preset's aggregation, and `options` are further options of the objective.
            """
            super().__init__(backend=backend)
            self.clip_range_low = clip_range if clip_range_low is None else clip_range_low
            self.clip_range_high = clip_range if clip_range_high is None else clip_range_high
            self._objective = _objective(preset, self.clip_range_low, self.clip_range_high, loss_agg_mode, options)

        def __call__(
            self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
        ) -> tuple[Tensor, dict[str, float]]:
            """Returns the loss and metrics of a micro-batch of (B, T) tensors, or of one (T,) sequence."""
            if logprob.ndim == 1:  # the tinker backend passes one sequence at a time
                logprob, old_logprob, action_mask, advantages = torch.atleast_2d(
                    logprob, old_logprob, action_mask, advantages
                )
            out = self._objective(logps=logprob, mask=action_mask, advantages=advantages, old_logps=old_logprob)
            dual_clip = ("pg_clipfrac_lower",) if self._objective.options.get("delta") else ()
            return out.loss, {name: value for name, value in out.metrics.items() if name in _METRICS + dual_clip}

        @classmethod
        def default_args(cls) -> dict[str, Any]:
            """Returns the preset's default `policy_loss_fn_args`."""
            return _default_args(preset)

    LossFn.__name__ = LossFn.__qualname__ = name  # so that Ray can pickle it by name
    LossFn.__doc__ = f"The `{preset}` preset as a Trinity-RFT policy loss. docs/migrating.md lists its arguments."
    return POLICY_LOSS_FN.register_module(f"groupwise_{preset}", LossFn, force=True)


def _default_args(preset: str) -> dict[str, Any]:
    """Returns a preset's default arguments. `loss_agg_mode` is left out, since Trinity-RFT would overwrite it."""
    objective = Objective.preset(preset)
    args: dict[str, Any] = dict(zip(("clip_range_low", "clip_range_high"), clip_range(objective) or (), strict=False))
    if objective.surrogate == "sapo":
        args |= {name: objective.options[_OUR_NAMES[name]] for name in ("tau_pos", "tau_neg")}
    return args


def _objective(preset: str, low: Any, high: Any, loss_agg_mode: str | None, given: dict[str, Any]) -> Objective:
    own = Objective.preset(preset)
    renamed = {name: ours for name, ours in _OUR_NAMES.items() if ours in own.options}
    options = {renamed.get(name, name): value for name, value in further_options(preset, given, also=renamed).items()}
    if clip_range(own) is not None and None in (low, high):
        raise GroupwiseError(
            f"Set clip_range, or clip_range_{'low' if low is None else 'high'}. policy_loss_fn_args replaces all of "
            f"the defaults, which are {_default_args(preset)}."
        )
    if (low, high) != (None, None):
        options |= clip_options(preset, "clip_range", low, high)
    if loss_agg_mode is not None:
        options["aggregation"] = aggregation(loss_agg_mode)
    objective = Objective.preset(preset, **options)
    if objective.aggregation == "constant" and objective.max_completion_length is None:
        raise GroupwiseError(
            f"This {preset} loss divides by a constant length. In policy_loss_fn_args, set max_completion_length to "
            f"model.max_response_tokens, beside the defaults {_default_args(preset)}."
        )
    return objective


BNPOLossFn = _loss_fn("BNPOLossFn", "bnpo")
CISPOLossFn = _loss_fn("CISPOLossFn", "cispo")
DAPOLossFn = _loss_fn("DAPOLossFn", "dapo")
DrGRPOLossFn = _loss_fn("DrGRPOLossFn", "dr_grpo")
GMPOLossFn = _loss_fn("GMPOLossFn", "gmpo")
GRPOLossFn = _loss_fn("GRPOLossFn", "grpo")
GSPOLossFn = _loss_fn("GSPOLossFn", "gspo")
GSPOTokenLossFn = _loss_fn("GSPOTokenLossFn", "gspo_token")
LUSPOLossFn = _loss_fn("LUSPOLossFn", "luspo")
RLOOLossFn = _loss_fn("RLOOLossFn", "rloo")
SAPOLossFn = _loss_fn("SAPOLossFn", "sapo")
VESPOLossFn = _loss_fn("VESPOLossFn", "vespo")
