"""Loads the policy and the reference, picks their path and speed-ups, and spreads them over the ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from groupwise.checkpoint.fingerprints import fingerprints, weights_checksum
from groupwise.config import TrainConfig
from groupwise.engine.speedups import BF16, available_speedups, with_speedups
from groupwise.engine.startup_check import check_images, choose_policy
from groupwise.errors import GroupwiseError, warn
from groupwise.learner.reference import frozen_copy
from groupwise.model.backbone import Speedup
from groupwise.model.kernels.linear import keep_fewer_kernels
from groupwise.model.loading import ModelSource, check_trainable
from groupwise.model.lora import unwrapped
from groupwise.model.memory import TokenBudget
from groupwise.model.moe import Routers
from groupwise.model.parallel import ReplicatedModel, ShardedModel, broadcast_weights
from groupwise.model.policy import PlainPolicy, Policy, TreePolicy
from groupwise.objective.objective import Objective
from groupwise.rollout.task import Task
from groupwise.runtime.device import keep_freed_memory, pick_bf16
from groupwise.runtime.distributed import Ranks

_LAYER_STEPS_WORTH_COMPILING = 60_000


@dataclass(frozen=True)
class Models:
    parallel: ReplicatedModel  # the policy, as it lies across the ranks
    reference: Policy | None
    start: Mapping[str, Any]  # what tells these starting weights from others
    budget: TokenBudget


def loaded_models(
    task: Task,
    other: ModelSource | None,
    device: torch.device,
    ranks: Ranks,
    objective: Objective,
    config: TrainConfig,
    shows_pictures: bool,
    say: Callable[[list[str]], None],
) -> Models:
    """Loads the weights. `other` is a `ref_model`, and `say` prints which speed-ups the run must do without."""
    model = task.source.load(device, config.seed)
    check_trainable(model)
    keep_freed_memory()
    keep_fewer_kernels()
    broadcast_weights(model, ranks)
    checksum, partly_random = weights_checksum(model, vocabulary := task.source.tokenizer.vocab_size)
    start = {"name": task.source.name, **fingerprints(model), "checksum": checksum}
    start["partly_random"] = partly_random and task.source.is_loaded  # our own loading is seeded
    policy = checked_policy(unwrapped(model), task, shows_pictures)
    policy = policy_with_speedups(policy, config, task.source.context_length, say)
    reference = None
    if other is not None:
        broadcast_weights(loaded := other.load(device), ranks)
        start["ref_model"] = weights_checksum(loaded, vocabulary)[0]
        reference = checked_policy(unwrapped(loaded), task, shows_pictures=True)
    elif objective.beta > 0:
        reference = frozen_copy(policy)
    for name, each in (("The model", policy), ("ref_model", other and reference)):
        if isinstance(each, PlainPolicy):
            warn(f"{name} runs on padded rows, which is slower than the prefix tree, because {each.reason}.")
    parallel = ShardedModel(model, policy, ranks, reference) if config.fsdp else ReplicatedModel(model, policy, ranks)
    return Models(
        parallel, reference, start, TokenBudget(policy, config.token_budget, ranks.size if config.fsdp else 1)
    )


def checked_policy(model: PreTrainedModel, task: Task, shows_pictures: bool) -> Policy:
    """Returns the policy on the prefix tree if it is right there, with pictures too if the run has any."""
    policy, image_encoder = choose_policy(model), task.encode.image_encoder
    if image_encoder is None:
        return policy
    try:
        no_images_reason = check_images(policy, image_encoder.trial(task.encode.chat))
    except GroupwiseError:
        if shows_pictures:
            raise
        no_images_reason = "a trial picture failed"
    if not isinstance(policy, TreePolicy) or no_images_reason is None:
        return policy
    return (
        PlainPolicy(model, no_images_reason) if shows_pictures else replace(policy, no_images_reason=no_images_reason)
    )


def policy_with_speedups(
    policy: Policy, config: TrainConfig, context_length: int | None, say: Callable[[list[str]], None]
) -> Policy:
    """Adds the speed-ups that pass their check. If one that the config asks for fails, that is an error."""
    model, checkpoints_pictures = policy.model, config.gradient_checkpointing is not False
    policy = replace(policy, bf16=pick_bf16(model.device, config.bf16), checkpoints_pictures=checkpoints_pictures)
    if model.dtype == torch.float64:
        policy.bf16 = False
        if config.bf16:
            raise _cannot("bf16", "the model is in float64")
    if isinstance(policy, PlainPolicy) and config.torch_compile:
        raise _cannot("torch_compile", f"this model is off the tree path, because {policy.reason}")
    if not isinstance(policy, TreePolicy):
        return policy

    wanted = available_speedups(policy)
    if _compiles(policy, config):
        say(["Compiling the model's layers, which can take a minute. torch_compile=False skips this."])
        wanted.append(Speedup.COMPILE)
    policy, failures = with_speedups(policy, wanted, context_length)
    for option, name in (("bf16", BF16), ("torch_compile", Speedup.COMPILE)):
        if getattr(config, option) and name in failures:
            raise _cannot(option, failures[name])
    say([f"Note: running without {name}, because {reason}" for name, reason in failures.items()])
    return policy


def _compiles(policy: Policy, config: TrainConfig) -> bool:
    """Whether to use torch.compile. Decided from the run's size, not by timing, so that runs are reproducible."""
    if Routers.of(policy.model) is not None:
        if config.torch_compile:
            raise _cannot("torch_compile", "compiled layers would hide what a mixture of experts' routers choose")
        return False
    if config.torch_compile is not None:
        return config.torch_compile
    batches = config.steps / (config.steps_per_generation * config.num_iterations)
    layer_steps = batches * config.max_new_tokens * len(policy.layers)
    return policy.model.device.type != "mps" and layer_steps >= _LAYER_STEPS_WORTH_COMPILING


def _cannot(option: str, reason: str) -> GroupwiseError:
    return GroupwiseError(f"{option}=True cannot take effect: {reason}. Leave it unset, or set it to False.")
