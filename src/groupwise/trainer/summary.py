"""A run in words, for its start-up lines and for run.json."""

from dataclasses import asdict
from typing import Any

import torch

from groupwise.calling import name_of
from groupwise.config import TrainConfig
from groupwise.data.feed import Feed
from groupwise.data.source import sources_of
from groupwise.engine.builtin import EngineLimits
from groupwise.model.loading import ModelSource
from groupwise.model.policy import PlainPolicy, Policy, TreePolicy
from groupwise.objective.objective import Objective
from groupwise.provenance.inputs import adapter_settings
from groupwise.provenance.secrets import flags_without_secrets
from groupwise.redaction import printable
from groupwise.rollout.offline import OfflineData
from groupwise.rollout.task import Task


def describe(
    task: Task,
    policy: Policy,
    data: Feed | OfflineData | None,
    config: TrainConfig,
    token_budget: int,
    limits: EngineLimits,
    ranks: int,
) -> list[str]:
    """Returns the start-up lines: what was picked for the user, and the counts that follow from the config."""
    model = policy.model
    precision = str(model.dtype).removeprefix("torch.")
    if getattr(model, "is_quantized", False):
        precision = f"{'bfloat16' if policy.bf16 else precision} over a quantised base"
    elif policy.bf16 and model.dtype != torch.bfloat16:
        precision = f"bfloat16 over {precision} weights"
    size, trained = model.num_parameters(), model.num_parameters(only_trainable=True)
    parameters = f"{size / 1e6:,.1f}M parameters" + (f" ({trained:,} trained)" if trained < size else "")
    lasts = config.steps_per_generation * config.num_iterations
    lines = [
        f"Model: {task.source.name}, {parameters}, {precision} on {model.device}",
        path_line(policy),
    ]
    micro_batches = f"in micro-batches of up to {token_budget:,} tokens"
    micro_batches += {True: ", checkpointed", False: ", never checkpointed", None: ""}[config.gradient_checkpointing]
    if data is None:
        lines += ["Data: what your loop gives it", f"Steps: {config.steps}, {micro_batches}"]
    else:
        rows, about_data, about_batch = _sampled(data, config) if isinstance(data, Feed) else _stored(data, config)
        lines += [
            f"Data: {about_data}",
            f"Batch: {about_batch}, new every {'step' if lasts == 1 else f'{lasts} steps'} of {config.steps}",
            f"Step: {_counted(round(rows / config.steps_per_generation, 1), 'completion')}, {micro_batches}",
        ]
    if config.output_dir:
        lines.append(f"Folder: {config.output_dir}")
    if ranks > 1 or config.fsdp:
        lines.append(f"Ranks: {ranks}, {'with sharded weights' if config.fsdp else 'each with all the weights'}")
    if not isinstance(data, OfflineData):
        lines.append(sampler_line(config, policy, limits))
    if task.episodes is not None and task.episodes.toolbox.names:
        how = "the chat template's own format"
        if not task.encode.chat.writes_calls:
            how = "<tool_call> tags, since the chat template has none. The model may need a warm start to learn them"
        lines.append(f"Tools: {', '.join(task.episodes.toolbox.names)}, called in {how}")
    if task.agent is not None:
        lines.append(f"Agent: {printable(task.agent.agent.name)}, with up to {_counted(config.max_turns, 'call')}")
        return lines
    if isinstance(data, Feed) and data.first.messages and data.first.messages[-1]["role"] == "assistant":
        lines.append(
            f"Note: {printable(data.first.source)} ends with the assistant's message, which the model continues."
        )
    if isinstance(data, Feed) and not data.first.messages and not task.episodes and task.source.tokenizer.chat_template:
        lines.append(
            "Note: text prompts go to this chat model as they are. use_chat_template makes them user messages."
        )
    return lines


def objective_lines(objective: Objective, config: TrainConfig, teacher: str | None, has_rewards: bool) -> list[str]:
    """Returns the start-up lines on the sampler correction, the teacher, and parts of the objective that are idle."""
    lines = []
    if mode := objective.sampler_correction_mode:
        lines.append(f"Sampler correction: {mode}")
    if teacher:
        is_alone = has_rewards and objective.advantage_estimator == "none"
        lines.append(f"Teacher: {teacher}, {objective.teacher_loss} loss" + ", and rewards are only logged" * is_alone)
    level = objective.importance_sampling_level
    has_one_ratio = objective.surrogate == "gmpo" or (objective.surrogate == "ppo" and level.startswith("sequence"))
    if has_one_ratio and level != "sequence_sum" and config.steps_per_generation * config.num_iterations == 1:
        name = "gmpo" if objective.surrogate == "gmpo" else "gspo"
        same = f"{name} equals grpo" if objective.aggregation == "sequence_mean" else "its level and bounds do nothing"
        lines.append(
            f"Note: with one update a batch every ratio is 1, so {same}. For more updates, raise steps_per_generation."
        )
    return lines


def path_line(policy: Policy) -> str:
    if isinstance(policy, PlainPolicy):
        return f"Path: plain padded rows and generate, which is slower, because {policy.reason}"
    speedups = policy.speedups if isinstance(policy, TreePolicy) else ()
    return "Path: prefix tree" + f", with {', '.join(speedups)}" * bool(speedups)


def sampler_line(config: TrainConfig, policy: Policy, limits: EngineLimits) -> str:
    ahead = f", drawing {config.max_staleness} x {config.prompts_per_batch} groups ahead" * bool(config.max_staleness)
    if not config.uses_vllm:
        cache = f", with a KV cache of up to {limits.kv_cache_tokens:,} tokens" * isinstance(policy, TreePolicy)
        return f"Sampler: built in{cache}{ahead}"
    where = f"at {config.vllm_server_base_url}" if config.vllm_server_base_url else "started by this run"
    if config.reserved_gpus:
        where += f", on GPU {', '.join(map(str, config.reserved_gpus))}"
    elif config.starts_vllm and policy.model.device.type == "cuda":
        where += ", asleep during the update"
    return f"Sampler: vLLM {where}{ahead}"


def resolved_recipe(
    task: Task,
    data: Any,
    conversations: Any,
    reference: ModelSource | None,
    optimizer: Any,
    objective: Objective,
    config: TrainConfig,
) -> dict[str, Any]:
    """Returns the run as run.json records it, with every option filled in."""
    recipe = {"model": task.source.name, "data": _named(data), "rewards": task.scorer.names}
    extras = {"conversations": _named(conversations), "ref_model": reference and reference.name}
    extras["optimizer"] = optimizer and name_of(optimizer)
    if (adapter := task.source.peft_config) is not None:
        extras["peft_config"] = adapter_settings(adapter)
    if (episodes := task.episodes) is not None:
        extras |= {
            "tools": episodes.toolbox.names,
            "environment": episodes.environment and name_of(episodes.environment),
        }
    extras["agent"] = task.agent and task.agent.agent.name
    recipe |= {key: value for key, value in extras.items() if value}
    settings = asdict(config) | {"vllm_args": flags_without_secrets(config.vllm_args)}
    return recipe | {"objective": objective.options, "config": settings}


def _sampled(feed: Feed, config: TrainConfig) -> tuple[float, str, str]:
    rows = config.prompts_per_batch * config.group_size
    return (
        rows,
        "a stream of prompts" if feed.size is None else _counted(feed.size, "prompt"),
        f"{_counted(config.prompts_per_batch, 'prompt')} x {config.group_size} = {_counted(rows, 'completion')} of up "
        f"to {_counted(config.max_new_tokens, 'token')}",
    )


def _stored(stored: OfflineData, config: TrainConfig) -> tuple[float, str, str]:
    conversations, size = _counted(len(stored.conversations), "stored conversation"), config.prompts_per_batch
    if not stored.names:
        return size, f"{conversations} without rewards, so the steps are supervised", _counted(size, "conversation")
    rows = size * len(stored.conversations) / len(stored.groups)
    return rows, f"{conversations} in {_counted(len(stored.groups), 'group')}", _counted(size, "group")


def _counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


def _named(data: Any) -> Any:
    if data is None:
        return None
    sources = sources_of(data)
    return str(sources[0]) if len(sources) == 1 else [{"data": str(each), "weight": each.weight} for each in sources]
