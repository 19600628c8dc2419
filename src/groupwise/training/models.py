"""From the checked sources to the policy and the reference, on their device and spread over the ranks."""

from collections.abc import Callable
from typing import Any

import torch

from groupwise.errors import warn
from groupwise.objective.objective import Objective
from groupwise.policy.adapters import unwrapped
from groupwise.policy.device import keep_freed_memory
from groupwise.policy.loading import ModelSource, check_trainable
from groupwise.policy.policies import PlainPolicy, Policy
from groupwise.policy.products import keep_fewer_kernels
from groupwise.training.config import TrainConfig
from groupwise.training.identity import fingerprints, weights_checksum
from groupwise.training.machinery import checked_policy, sped_up_policy
from groupwise.training.ranks import Ranks
from groupwise.training.reference import frozen_copy
from groupwise.training.spread import Replicated, Sharded, start_alike
from groupwise.training.task import Task


def loaded_models(
    task: Task,
    other: ModelSource | None,
    device: torch.device,
    ranks: Ranks,
    objective: Objective,
    config: TrainConfig,
    shows_pictures: bool,
    say: Callable[[list[str]], None],
) -> tuple[Replicated, Policy | None, dict[str, Any]]:
    """The policy, the reference, and what tells these starting weights from others. `other` is a `ref_model`."""
    model = task.source.load(device, config.seed)
    check_trainable(model)
    keep_freed_memory()
    keep_fewer_kernels()
    start_alike(model, ranks)
    checksum, partly_random = weights_checksum(model, vocabulary := task.source.tokenizer.vocab_size)
    start = {"name": task.source.name, **fingerprints(model), "checksum": checksum}
    start["partly_random"] = partly_random and task.source.is_loaded  # our own loading is seeded
    policy = checked_policy(unwrapped(model), task, shows_pictures)
    policy = sped_up_policy(policy, config, task.source.context_length, say)
    reference = None
    if other is not None:
        start_alike(loaded := other.load(device), ranks)
        start["ref_model"] = weights_checksum(loaded, vocabulary)[0]
        reference = checked_policy(unwrapped(loaded), task, shows_pictures=True)
    elif objective.beta > 0:
        reference = frozen_copy(policy)
    for name, each in (("The model", policy), ("ref_model", other and reference)):
        if isinstance(each, PlainPolicy):
            warn(f"{name} runs on padded rows, which is slower than the prefix tree, because {each.reason}.")
    spread = Sharded(model, policy, ranks, reference) if config.fsdp else Replicated(model, policy, ranks)
    return spread, reference, start
