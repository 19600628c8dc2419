"""The attributes that scripts, callbacks and a rollout_func read off TRL's trainer. They are views of the run."""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from transformers import GenerationConfig

from groupwise.compat.trl.native import Native
from groupwise.compat.trl.scoring import Classifier
from groupwise.errors import GroupwiseError
from groupwise.model.lora import is_peft_model

_OF_THE_CONFIG = (
    "num_generations", "max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty",
    "use_vllm", "vllm_mode", "loss_type", "beta", "num_iterations", "importance_sampling_level", "log_completions",
    "log_multimodal", "log_unique_prompts", "num_completions_to_print", "mask_truncated_completions",
    "multi_objective_aggregation", "off_policy_mask_threshold", "scale_rewards",
    "shuffle_dataset", "top_entropy_quantile", "use_adaptive_entropy", "use_transformers_continuous_batching",
    "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_importance_sampling_correction",
    "vllm_importance_sampling_mode", "vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max",
)  # fmt: skip
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "cache_implementation")


def _eos_token_ids(native: Native, _args: Any) -> list[int]:
    declared, own = (
        native.models.parallel.policy.model.generation_config.eos_token_id,
        native.source.tokenizer.eos_token_id,
    )
    ids = [declared] if isinstance(declared, int) else list(declared or ())
    return ids if own in ids else [own, *ids]


def _pad_token_id(native: Native, _args: Any) -> int:
    tokenizer = native.source.tokenizer
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def _generation_kwargs(native: Native, args: Any) -> dict[str, Any]:
    return {
        "max_new_tokens": args.max_completion_length,
        "do_sample": True,
        "pad_token_id": _pad_token_id(native, args),
        "bos_token_id": native.source.tokenizer.bos_token_id,
        "eos_token_id": _eos_token_ids(native, args),
        **{name: getattr(args, name) for name in _SAMPLING},
        **(args.generation_kwargs or {}),
    }


def _router_coefficient(native: Native, args: Any) -> float:
    own = getattr(native.source.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return own if args.router_aux_loss_coef is None else args.router_aux_loss_coef


def _reward_weights(native: Native, _args: Any) -> torch.Tensor:
    return torch.tensor(native.objective.reward_weights or [1] * len(native.scorer.names), dtype=torch.float32)


def _reference(native: Native, _args: Any) -> Any:
    """Returns the reference model. TRL has none for an adapter."""
    return (
        None
        if native.models.reference is None or is_peft_model(native.models.parallel.model)
        else native.models.reference.model
    )


def _functions(native: Native) -> list[Any]:
    return [reward.function for reward in native.scorer.rewards.values()]


def _entropy_coefficient(native: Native, args: Any) -> float:
    return native.internals.entropy_coefficient if native.internals.step else args.entropy_coef


_DERIVED: dict[str, Callable[[Native, Any], Any]] = {
    "aux_loss_enabled": lambda native, args: (
        hasattr(native.source.config.get_text_config(), "output_router_logits")
        and bool(_router_coefficient(native, args))
    ),
    "chat_template": lambda *_: None,  # TRL's stand-in for the tokenizer's own, which we never need
    "chat_template_kwargs": lambda _, args: args.chat_template_kwargs or {},
    "continuous_batching_config": lambda *_: None,
    "entropy_coef": _entropy_coefficient,
    "environment_factories": lambda native, _: native.environments.factories if native.environments.given else None,
    "environments": lambda native, _: native.environments.in_use if native.environments.given else None,
    "eos_token_ids": _eos_token_ids,
    "epsilon_high": lambda _, args: args.epsilon if args.epsilon_high is None else args.epsilon_high,
    "epsilon_low": lambda _, args: args.epsilon,
    "generation_config": lambda native, args: GenerationConfig(
        **_generation_kwargs(native, args) | {"disable_compile": True}
    ),
    "generation_kwargs": _generation_kwargs,
    "max_tool_calling_iterations": lambda _, args: (
        sys.maxsize if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations
    ),
    "num_generations_eval": lambda _, args: args.num_generations_eval or args.num_generations,
    "pad_to_multiple_of": lambda _, args: None if args.pad_to_multiple_of == "auto" else args.pad_to_multiple_of,
    "pad_token_id": _pad_token_id,
    "ref_model": _reference,
    "reward_funcs": lambda native, _: [
        each.model if isinstance(each, Classifier) else each for each in _functions(native)
    ],
    "reward_processing_classes": lambda native, _: [
        f.tokenizer if isinstance(f, Classifier) else None for f in _functions(native)
    ],
    "reward_weights": _reward_weights,
    "router_aux_loss_coef": _router_coefficient,
    "tools": lambda native, _: native.environments.all_tools,
}
_EDITABLE_IN_PLACE = ("generation_config", "generation_kwargs", "reward_funcs", "reward_weights", "tools")
NAMES = frozenset({*_OF_THE_CONFIG, *_DERIVED})


class Attributes:
    """Computes each attribute when it is read, and notices an edit to one that was handed out."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self._handed_out: dict[str, tuple[Any, Any]] = {}  # with a copy of each

    def get(self, name: str, args: Any) -> Any:
        if name in _OF_THE_CONFIG:
            return getattr(args, name)
        value = _DERIVED[name](self._native, args)
        if name not in _EDITABLE_IN_PLACE:
            return value
        if name not in self._handed_out or not _equal(self._handed_out[name][1], value):
            self._handed_out[name] = value, value.clone() if torch.is_tensor(value) else copy(value)
        return self._handed_out[name][0]

    def refuse_edits(self) -> None:
        for name, (value, original) in self._handed_out.items():
            if not _equal(value, original):
                raise without_effect(name)


def without_effect(name: str) -> GroupwiseError:
    return GroupwiseError(f"Setting trainer.{name} would have no effect. Give it when the trainer is made.")


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if torch.is_tensor(first) else first == second
