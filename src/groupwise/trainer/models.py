"""Loads the policy and the reference, picks their path and speed-ups, and spreads them over the ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from groupwise.checkpoint.fingerprints import add_other_model, dtype_of, start_of
from groupwise.config import TrainConfig
from groupwise.engine.builtin import EngineLimits
from groupwise.engine.speedups import (
    BF16,
    available_speedups,
    frozen_with_speedups,
    suits_the_cpu_kernels,
    with_speedups,
)
from groupwise.engine.startup_check import check_images, choose_policy
from groupwise.engine.vllm.teacher import TeacherServer
from groupwise.errors import GroupwiseError, warn
from groupwise.learner.reference import frozen_copy
from groupwise.model.backbone import Speedup
from groupwise.model.deferred.layers import first_layers
from groupwise.model.deferred.parameters import CannotDefer
from groupwise.model.kernels.linear import keep_fewer_kernels
from groupwise.model.loading import ModelSource, check_trainable
from groupwise.model.lora import unwrapped
from groupwise.model.memory import TokenBudget
from groupwise.model.parallel import ReplicatedModel, ShardedModel, broadcast_weights
from groupwise.model.policy import PlainPolicy, Policy, TreePolicy
from groupwise.model.precision import Precision, cast_weights, has_bfloat16_weights
from groupwise.model.sizes import ModelSizes
from groupwise.objective.objective import Objective
from groupwise.rollout.task import Task
from groupwise.runtime.device import keep_freed_memory, total_memory
from groupwise.runtime.distributed import Ranks
from groupwise.trainer.memory_plan import (
    Hardware,
    Job,
    MemoryPlan,
    Sharding,
    check_room_to_gather,
    memory_lines,
    plan_memory,
    remedies,
)
from groupwise.trainer.placement import (
    Placement,
    cannot_take_effect,
    check_compiling,
    check_off_the_tree,
    check_replay,
)

_LAYER_STEPS_WORTH_COMPILING = 60_000


@dataclass(frozen=True)
class Models:
    parallel: ReplicatedModel  # the policy, as it lies across the ranks
    reference: Policy | None
    start: Mapping[str, Any]  # what tells these starting weights from others
    budget: TokenBudget
    limits: EngineLimits
    plan: MemoryPlan
    teacher: Policy | TeacherServer | None = None


def loaded_models(
    task: Task,
    other: ModelSource | None,
    placement: Placement,
    ranks: Ranks,
    objective: Objective,
    config: TrainConfig,
    shows_pictures: bool,
    say: Callable[[list[str]], None],
    *,
    samples: bool = True,
    teacher: ModelSource | TeacherServer | None = None,
) -> Models:
    """Loads the weights. `other` is a `ref_model`. `say` prints the memory plan, and any speed-up that is missing."""
    source, device, precision = task.source, placement.device, placement.precision(task.source, config)
    frozen = {"ref_model": other, "teacher": teacher}
    others = {name: each for name, each in frozen.items() if isinstance(each, ModelSource)}
    formats = {name: placement.precision(each, config, is_trained=False) for name, each in others.items()}
    held = {name: each.sizes().frozen_bytes(formats[name]) for name, each in others.items()}

    def job_of(model: Any, sizes: ModelSizes, precision: Precision, on_the_tree: bool) -> Job:
        return Job(
            sizes=sizes,
            config=config,
            precision=precision,
            hardware=Hardware(device.type, total_memory(device), ranks.size),
            on_the_tree=on_the_tree,
            has_kl=objective.beta > 0,
            ref_model_bytes=held.get("ref_model"),
            teacher_bytes=held.get("teacher", 0),
            sharding=Sharding.of(model, is_deferred=source.why_it_is_loaded_whole is None),
        )

    def checked(model: Any) -> Policy:
        check_trainable(model)
        keep_fewer_kernels()
        start["dtype"] = dtype_of(model)  # before a failure of bfloat16 can widen it
        policy = checked_policy(unwrapped(model), task, shows_pictures)
        replays = placement.can_differ if config.replay_routing is None else config.replay_routing
        policy = replace(policy, bf16=precision.bf16, replays_routing=check_replay(policy.model, config) and replays)
        return policy_with_speedups(policy, config, source.context_length, say)

    def checked_reference(model: Any) -> Policy:
        policy = replace(checked_policy(unwrapped(model), task, shows_pictures=True), bf16=has_bfloat16_weights(model))
        if isinstance(policy, TreePolicy):
            policy, failures = frozen_with_speedups(policy)
            say([f"Note: a frozen model runs without {name}, because {why}" for name, why in failures.items()])
        return policy

    if not source.is_loaded:
        job = job_of(source.outline(), sizes := source.sizes(), precision, sizes.is_on_the_tree)
        say(memory_lines(plan := plan_memory(job), [] if plan.fits else remedies(job)))
        if samples:
            check_room_to_gather(job)
    start: dict[str, Any] = {}
    model, policy = _loaded(source, checked, precision, device, ranks, config, None)
    loaded, policies = {}, {}
    for name, its_source in others.items():
        loaded[name], policies[name] = _loaded(
            its_source, checked_reference, formats[name], device, ranks, config, name
        )
    reference = policies.get("ref_model") or (frozen_copy(policy, config) if objective.beta > 0 else None)
    for name, each in {"The model": policy, **policies}.items():
        if isinstance(each, PlainPolicy):
            warn(f"{name} runs on padded rows, which is slower than the prefix tree, because {each.reason}.")
    if isinstance(policy, PlainPolicy):
        check_off_the_tree(config)
    actual = Precision(policy.bf16, policy.model.dtype)
    sizes = ModelSizes.of(model)
    sizes = sizes if policy.is_on_cpu_kernels else replace(sizes, kept_on_cpu_kernels=0)
    plan = plan_memory(job := job_of(model, sizes, actual, isinstance(policy, TreePolicy)))
    budget = TokenBudget(policy, plan.token_budget)
    parallel = ReplicatedModel(model, policy, ranks)
    if config.fsdp:
        beside = [each for each in (reference, policies.get("teacher")) if each]
        parallel = ShardedModel(model, policy, ranks, beside, mixed_precision=job.has_mixed_precision)
    start = start_of(model, vocabulary := source.tokenizer.vocab_size) | start | {"name": source.name}
    start["partly_random"] &= source.is_loaded  # our own loading is seeded
    for name, its_model in loaded.items():
        add_other_model(start, name, its_model, vocabulary)
    if isinstance(teacher, TeacherServer):
        start["teacher"] = start["rounded"]["teacher"] = teacher.model
    keep_freed_memory()
    limits = EngineLimits(plan.kv_cache_tokens, plan.rows, plan.prefill_tokens, bool(config.kv_cache_tokens))
    return Models(
        parallel,
        reference,
        start,
        budget,
        limits,
        plan,
        teacher if isinstance(teacher, TeacherServer) else policies.get("teacher"),
    )


def _loaded(
    source: ModelSource,
    check: Callable[[Any], Policy],
    precision: Precision,
    device: torch.device,
    ranks: Ranks,
    config: TrainConfig,
    role: str | None,
) -> tuple[Any, Policy]:
    """Returns the model, or the frozen one with that `role`, and the policy that `check` makes of it.

    With `fsdp` its layers are deferred, for each rank to read its own part, and `check` sees only the first few.
    """
    arguments = (device, precision, 0 if role else config.seed, role is None)
    if config.fsdp:
        try:
            broadcast_weights(model := source.load_deferred(*arguments), ranks)
            with first_layers(unwrapped(model), device):
                policy = check(model)
                checked, is_narrow = len(policy.layers), has_bfloat16_weights(model)
        except CannotDefer as cause:
            name, model = role or "the model", None
            warn(f"Every rank loads all of {name} before fsdp shards it, because {cause}.")
        else:
            if not is_narrow:  # the check may have widened the layers that it saw
                cast_weights(model, device, torch.float32)
            if isinstance(policy, TreePolicy):
                policy.cache_bytes_per_token = policy.cache_bytes_per_token * len(policy.layers) // checked
            return model, policy
    broadcast_weights(model := source.load(*arguments), ranks)
    keep_freed_memory()
    return model, check(model)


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
    policy = replace(policy, checkpoints_pictures=config.gradient_checkpointing is not False)
    check_compiling(policy.model, config, policy.reason if isinstance(policy, PlainPolicy) else None)
    if not isinstance(policy, TreePolicy):
        return policy

    if (suits := suits_the_cpu_kernels(policy)) and not config.allows_cpu_kernels:
        option = "torch_compile" if config.torch_compile else "dtype" if config.dtype == "bfloat16" else "bf16"
        say([f"Note: running without {Speedup.CPU_KERNELS}, because {option} is set. Leave it unset to use them"])
    elif suits:
        on_the_kernels, failures = with_speedups(policy, [Speedup.CPU_KERNELS], context_length)
        if not failures:
            return on_the_kernels
        say([f"Note: running without {name}, because {reason}" for name, reason in failures.items()])
    if compiling := [Speedup.COMPILE] * _compiles(policy, config):
        say(["Compiling the model's layers, which can take a minute. torch_compile=False skips this."])
    policy, failures = with_speedups(policy, available_speedups(policy) + compiling, context_length)
    if BF16 in failures and has_bfloat16_weights(policy.model):
        if config.dtype:
            raise GroupwiseError(f"dtype='bfloat16' cannot take effect: {failures[BF16]}. Leave it unset.")
        cast_weights(policy.model, policy.model.device, torch.float32)
        policy, more = with_speedups(policy, available_speedups(policy) + compiling, context_length)
        failures |= more
    for option, name in (("bf16", BF16), ("torch_compile", Speedup.COMPILE)):
        if getattr(config, option) and name in failures:
            raise cannot_take_effect(option, failures[name])
    if Speedup.KERNEL in failures:
        warn(f"Sampling is slower, on attention in plain torch. Of {Speedup.KERNEL}, {failures.pop(Speedup.KERNEL)}.")
    say([f"Note: running without {name}, because {reason}" for name, reason in failures.items()])
    return policy


def _compiles(policy: Policy, config: TrainConfig) -> bool:
    """Whether to use torch.compile. Decided from the run's size, not by timing, so that runs are reproducible."""
    if policy.routers is not None:
        if config.torch_compile:
            raise cannot_take_effect("torch_compile", "compiled layers would hide the choices that replay_routing sets")
        return False
    if config.torch_compile is not None:
        return config.torch_compile
    batches = config.steps / (config.steps_per_generation * config.num_iterations)
    # The policy may have only its first layers.
    layers = getattr(policy.model.config.get_text_config(), "num_hidden_layers", len(policy.layers))
    layer_steps = batches * config.max_new_tokens * layers
    return policy.model.device.type != "mps" and layer_steps >= _LAYER_STEPS_WORTH_COMPILING
